"""The one rule for what of a user's may become text in a record, a log, a result or a page.

A string that the script holds is shown only if its source spells it or it names a part of a model.
Else its checksum stands in its place. In a command, the values of environment variables and of
credentials are masked, and so are their echoes in output and errors.

This imports only the standard library, since it also runs as the user's Python starts.
"""

import ast
import builtins
import dis
import functools
import hashlib
import json
import os
import re
import reprlib
import shlex
import sys
import traceback
import urllib.parse
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from itertools import islice
from numbers import Number
from pathlib import Path, PurePath
from typing import Any

MASK = "***"
Rule = Callable[[str], bool]  # may this string be shown?

# Strings that the script holds

_QUOTED = r"""'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*["]"""
# Comments and docstrings are matched only to be skipped. Parsing a large project takes seconds.
_SOURCE_TOKEN = re.compile(rf"""\#.*|(?s:'{{3}}.*?'{{3}}|"{{3}}.*?"{{3}})|({_QUOTED})|(\w+)""")
_KEY_IN_A_PATH = re.compile(rf"\[({_QUOTED})\]")
_STAND_IN_IN_A_PATH = re.compile(r"([.\[])(<text-[0-9a-f]{8}>)")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_MOST_ITEMS = 3
_SHORT = reprlib.Repr()
_SHORT.maxstring = 80

_source_files: set[str] = set()
_spelled: set[str] = {""}
_hidden_names: dict[str, str] = {}  # paths that end in a private name, and how each is shown


def read_source(modules: Iterable[str]) -> None:
    """From now on, show the strings and names that these imported modules spell."""
    for module in modules:
        file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
        if not isinstance(file, str) or file in _source_files or file.endswith((".so", ".pyc")):
            continue
        _source_files.add(file)
        with suppress(OSError):
            source = Path(file).read_text(encoding="utf-8", errors="replace")
            for literal, name in set(_SOURCE_TOKEN.findall(source)):
                text = literal[1:-1] or name
                # argparse turns "--max-steps" into max_steps.
                _spelled.update((text, text.lstrip("-").replace("-", "_")))


def allow(names: Iterable[str]) -> None:
    """From now on, show these names: a model's parts, or the attributes of a library's object."""
    _spelled.update(names)


def allowed() -> frozenset[str]:
    """All that is shown so far, for another process to `allow`."""
    return frozenset(_spelled)


def is_spelled(text: str) -> bool:
    """Is it in the source that was read? A parameter's name, such as "0.weight", goes by parts."""
    unmangled = re.sub(r"^_\w+?(?=__)", "", text)
    parts = text.removeprefix("<parameter> ").removeprefix("<id of> ").split(".")
    return text in _spelled or unmangled in _spelled or _spelled.issuperset(parts)


@functools.lru_cache(maxsize=4096)
def looks_like_a_name(text: str) -> bool:
    """For a file's strings, which come with no source: "exp_avg", but no sentence and no token."""
    if not re.fullmatch(r"[\w./\[\]-]*", text, re.ASCII):
        return False
    for word in re.split(r"[\W_]", text):
        syllables = _SYLLABLE.findall(word)
        if len(syllables) > 6 or any(map(_is_too_long, syllables)):
            return False
    return True


def _is_too_long(syllable: str) -> bool:
    if syllable.isupper():
        return len(syllable) > 4
    return len(syllable) > (7 if syllable.isdigit() else 20)


def stand_in(text: str | bytes) -> str:
    """What is shown in the place of a private string. It is the same in every process."""
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return f"<text-{hashlib.blake2b(data, digest_size=4).hexdigest()}>"


def shown(value: Any, is_public: Rule = is_spelled) -> str:
    """In place of `repr`. Of a long container it gives the first few items."""
    if isinstance(value, str):
        return _SHORT.repr(str(value)) if is_public(value) else stand_in(value)
    if isinstance(value, bytes | bytearray):
        return stand_in(bytes(value))
    if isinstance(value, PurePath):
        return shown(str(value), is_public)
    if isinstance(value, Mapping):
        pairs = islice(value.items(), _MOST_ITEMS)
        items = [f"{shown(key, is_public)}: {shown(item, is_public)}" for key, item in pairs]
        brackets = "{}"
    elif isinstance(value, list | tuple | deque | set | frozenset):
        items = [shown(item, is_public) for item in islice(value, _MOST_ITEMS)]
        brackets = "()" if isinstance(value, tuple) else "[]"
    elif isinstance(value, Number | range | None):
        return reprlib.repr(value)
    else:
        return f"a {type(value).__name__}"  # its own `repr` may show all that it holds
    if len(value) > _MOST_ITEMS:
        items.append("...")
    return brackets[0] + ", ".join(items) + brackets[1]


def shown_key(key: Any) -> str:
    """A dict's key in a path. It is never cut short, so that no two keys have one path."""
    if isinstance(key, str) and not is_spelled(key):
        return stand_in(key)
    return repr(key)


def shown_name(name: str, after: str) -> str:
    """An attribute's, which a script can make from its data too. `after` is the path up to it."""
    if is_spelled(name):
        return name
    _hidden_names[f"{after}.{name}"] = f"{after}.{stand_in(name)}"
    return stand_in(name)


def shown_data(data: Any) -> Any:
    """A value that is stored whole, with a stand-in for each private string in it."""
    if isinstance(data, str):
        return data if is_spelled(data) else stand_in(data)
    if isinstance(data, Mapping):
        return {shown_data(key): shown_data(item) for key, item in data.items()}
    if isinstance(data, list | tuple | deque):
        return [shown_data(item) for item in data]
    is_numeric = getattr(getattr(data, "dtype", None), "kind", "f") in "biufc"
    if isinstance(data, Number | None) or (hasattr(data, "dtype") and is_numeric):
        return data
    return shown(data)


def without_odd_names(path: str) -> str:
    """Where there is no source to ask: only the dotted parts that look like names stay."""

    def shown_part(match: re.Match[str]) -> str:
        return match[0] if looks_like_a_name(match[0]) else stand_in(match[0])

    return re.sub(r"(?<=[./])[\w-]+", shown_part, path)


def respelled(path: str) -> str:
    """A stored path, as this process would write it.

    The process that stored it may have had other source, or have masked nothing.
    """

    def key_as_here(match: re.Match[str]) -> str:
        return f"[{shown_key(ast.literal_eval(match[1]))}]"

    def stand_in_as_here(match: re.Match[str]) -> str:
        text = _by_stand_in(len(_spelled)).get(match[2])
        if text is None:
            return match[0]
        return f"[{text!r}" if match[1] == "[" else f".{text}"

    path = _KEY_IN_A_PATH.sub(key_as_here, path)
    path = _STAND_IN_IN_A_PATH.sub(stand_in_as_here, path)
    for plain, hidden in _hidden_names.items():
        if path.startswith(plain) and path[len(plain) :][:1] in ("", ".", "[", " "):
            path = hidden + path.removeprefix(plain)
    return path


@functools.lru_cache(maxsize=1)
def _by_stand_in(count: int) -> dict[str, str]:
    """`count` only tells the cache that more has been spelled since."""
    return {stand_in(text): text for text in _spelled}


# Commands

_SETTING = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_BEFORE_SETTINGS = {"env", "export", "declare", "sudo", "time", "exec", "then", "do", "-e", "--env"}
_OPTIONS_OF_ENV = ("-u", "--unset", "-C", "--chdir")  # each takes one word
_SEPARATOR = re.compile(r"[;&|()\n]+")
_SHELL_WORD = re.compile(
    rf"""{_SEPARATOR.pattern}|(?:\\.|[^\s'";&|()]|'[^']*'|"(?:\\.|[^"\\])*")+"""
)
_CREDENTIAL = re.compile(
    r"(token|secrets?|password|passwd|passphrase|credentials?|(api|access|secret|private)_?keys?"
    r"|(^|_)(key|pass|pwd|pw|pat|auth|authorization|bearer|cookie|creds|dsn|webhook|sig|signature))"
    r"(_(id|value|string|url|\d+))?$"
)
# A vocabulary's tokens, a table's keys, and switches such as --use-auth-token.
_NO_CREDENTIAL = re.compile(
    r"(^|_)(pad|eos|bos|unk|sep|cls|mask|start|end|stop|special|image|max|min|per)_token(_id)?$"
    r"|token_id$|(^|_)(sort|label|text|input|target|output|metric|monitor|data|cache)_key$"
    r"|^(old)?pwd$|(^|_)(forward|backward|first|second|single|two)_pass$"
)
_URL_LOGIN = re.compile(r"(?<=://)[^\s/]+(?=@)")
_VALUE = rf"""(?P<value>{_QUOTED}|[^\s'",;&)}}\]]+)"""
_NAMED_VALUE = re.compile(
    rf"""(?<![\w.-])(?P<name>[\w.-]+)(?:=|['"] ?: ?|: (?:Bearer|Basic) )(?={_VALUE})"""
)
_SWITCHES = ("true", "false", "none", "null")
_SHORTEST_CREDENTIAL = 4  # characters; a shorter value is everywhere by chance
_SHORTEST_SETTING = 6

_credentials: set[str] = set()
_settings: set[str] = set()  # the values of commands' environment variables


def is_credential(name: str) -> bool:
    """Is an option or a variable of this name one, as --api-key is and --max-tokens is not?"""
    words = "_".join(_SYLLABLE.findall(name)).lower()
    return bool(_CREDENTIAL.search(words)) and not _NO_CREDENTIAL.search(words)


def masked_command(words: Sequence[str], *, is_shell: bool = True) -> list[str]:
    """The words with their secrets masked. From now on, echoes of those are masked too."""
    result = []
    takes_settings = is_shell
    previous = ""
    for word in words:
        setting = _SETTING.fullmatch(word)
        if re.fullmatch(r"-[a-z]*c", previous):  # as in `bash -lc`
            result.append(_mask_inline(_masked_script(word, is_shell=True)))
        elif setting and (takes_settings or setting[1].isupper()):
            _masked_argument(setting[2], "")  # for the secrets inside it
            (_credentials if is_credential(setting[1]) else _settings).add(setting[2])
            result.append(f"{setting[1]}={MASK}")
        else:
            result.append(_masked_argument(word, previous))
        if Path(word).name in _BEFORE_SETTINGS or (is_shell and _SEPARATOR.fullmatch(word)):
            takes_settings = True
        elif not (setting or word.startswith("-") or previous in _OPTIONS_OF_ENV):
            takes_settings = False
        previous = word
    return result


def _masked_argument(word: str, previous: str) -> str:
    follows_option = re.fullmatch(r"-[\w.-]+", previous) and not word.startswith("--")
    if follows_option and is_credential(previous):
        _credentials.add(word)
        return MASK
    name, _, value = word.partition("=")
    if value and re.fullmatch(r"[\w.+-]+", name):
        if is_credential(name):
            _credentials.add(value)
            return f"{name}={MASK}"
        # As in --export=ALL,NAME=value.
        return f"{name}={','.join(masked_command(_mask_inline(value).split(','), is_shell=False))}"
    if len(_SHELL_WORD.findall(word)) > 1:
        word = _masked_script(word, is_shell=False)
    return _mask_inline(word)


def _masked_script(script: str, *, is_shell: bool) -> str:
    """A command inside one word, as after `bash -c`. What is not masked stays as it was typed."""
    matches = list(_SHELL_WORD.finditer(script))
    words = [_unquoted(match[0]) for match in matches]
    masked_words = masked_command(words, is_shell=is_shell)
    for match, word, masked_word in reversed(list(zip(matches, words, masked_words, strict=True))):
        if masked_word != word:
            quoted = shlex.quote(masked_word) if " " in masked_word else masked_word
            script = script[: match.start()] + quoted + script[match.end() :]
    return script


def _unquoted(word: str) -> str:
    try:
        return "".join(shlex.split(word)) or word
    except ValueError:  # it ends in a backslash
        return word


def _mask_inline(text: str) -> str:
    """Mask and remember what shows by its form: a URL's login, `token=V`, and `"token": "V"`."""
    for login in _URL_LOGIN.findall(text):
        _credentials.add(login.rpartition(":")[2])
    text = _URL_LOGIN.sub(MASK, text)
    named = [match for match in _NAMED_VALUE.finditer(text) if _holds_credential(match)]
    for match in reversed(named):
        _credentials.add(match["value"].strip("'\""))
        text = text[: match.start("value")] + MASK + text[match.end("value") :]
    return text


def _holds_credential(match: re.Match[str]) -> bool:
    return is_credential(match["name"]) and match["value"].lower() not in _SWITCHES


# Echoes


def _known_credentials() -> set[str]:
    """Those of the commands seen so far, and of this process's own command and environment."""
    _note_process(tuple(sys.orig_argv), tuple(os.environ.items()))
    long_enough = {value for value in _credentials if len(value) >= _SHORTEST_CREDENTIAL}
    return {value for value in long_enough if value.lower() not in _SWITCHES}


@functools.lru_cache(maxsize=1)
def _note_process(words: tuple[str, ...], environment: tuple[tuple[str, str], ...]) -> None:
    masked_command(words)
    for name, value in environment:
        _mask_inline(value)
        if is_credential(name):
            _credentials.add(value)


def _without(values: Iterable[str], text: str) -> str:
    forms: set[str] = set()
    for value in values:
        escaped = (repr(value)[1:-1], json.dumps(value)[1:-1])
        forms.update((value, *escaped, urllib.parse.quote(value, safe="", errors="replace")))
    for form in sorted(forms, key=len, reverse=True):  # one may be a part of another
        text = text.replace(form, MASK)
    return text


def masked_output(text: str) -> str:
    """What a script printed or raised, without credentials and values from its environment."""
    credentials = _known_credentials()
    # The inherited paths stay, since a traceback is of little use without them.
    inherited = {value for value in os.environ.values() if not value.startswith(("/", "."))}
    settings = {value for value in inherited | _settings if len(value) >= _SHORTEST_SETTING}
    return _mask_inline(_without(credentials | settings, text))


def masked_data(data: Any) -> Any:
    """Our own text, such as a file's name or a whole result, without the known credentials."""
    # A password such as "optimizer" would take our own words with it.
    credentials = {value for value in _known_credentials() if not _is_a_word(value)}
    return map_texts(lambda text: _URL_LOGIN.sub(MASK, _without(credentials, text)), data)


def _is_a_word(value: str) -> bool:
    return len(value) < _SHORTEST_SETTING or bool(re.fullmatch(r"[a-z]{1,10}", value))


def masked_settings(settings: Mapping[Any, Any]) -> dict[Any, Any]:
    """Settings that the user hands over by name, such as `vars(args)`, without credentials."""
    result: dict[Any, Any] = {}
    for name, value in settings.items():
        if isinstance(value, str) and is_credential(str(name)):
            result[name] = MASK
        elif isinstance(value, Mapping):
            result[name] = masked_settings(value)
        else:
            result[name] = map_texts(_mask_inline, value)
    return dict(masked_data(result))


def map_texts(function: Callable[[str], str], data: Any) -> Any:
    """Rebuild dataclasses, dicts, lists and tuples around `function` of each string."""
    if isinstance(data, str):
        return function(data)
    if type(data) is dict:
        return {map_texts(function, key): map_texts(function, item) for key, item in data.items()}
    if type(data) in (list, tuple):
        return type(data)(map_texts(function, item) for item in data)
    if is_dataclass(data) and not isinstance(data, type):
        values = {field.name: getattr(data, field.name) for field in fields(data) if field.init}
        return replace(data, **{name: map_texts(function, item) for name, item in values.items()})
    return data


# Errors


def error_text(error: BaseException) -> str:
    """Its type and its message, without what that quotes of the script's data."""
    message = str(error)
    if _is_raised_by_the_script(error):
        message = message if is_spelled(message) else stand_in(message)
    else:
        message = re.sub(rf"(?<!\w)b?({_QUOTED})", _quotation, message)
    return masked_output(f"{type(error).__name__}: {message}")


def _quotation(match: re.Match[str]) -> str:
    text = match[1][1:-1]
    # As in "'Tensor' object has no attribute 'step'".
    is_code = match.string.startswith(" object", match.end()) or match.string.endswith(
        "attribute ", 0, match.start()
    )
    is_code |= hasattr(builtins, text) or text.startswith("__")
    return match[0] if is_code or is_spelled(text) else stand_in(text)


def _is_raised_by_the_script(error: BaseException) -> bool:
    """By a `raise` of its own, which may have put anything into the message."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or last.tb_frame.f_code.co_filename not in _source_files:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def traceback_text(error: BaseException) -> str:
    lines = traceback.format_tb(error.__traceback__)
    return "".join(["Traceback (most recent call last):\n", *lines, error_text(error), "\n"])
