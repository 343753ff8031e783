"""Mask the credentials and environment values in a command, and their echoes anywhere else."""

import functools
import json
import os
import re
import shlex
import sys
import urllib.parse
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from trainmem.privacy.strings import QUOTED, SYLLABLE

MASK = "***"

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
_VALUE = rf"""(?P<value>{QUOTED}|[^\s'",;&)}}\]]+)"""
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
    words = "_".join(SYLLABLE.findall(name)).lower()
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
