"""A string that the script holds is shown only if its source spells it or it names a model's part.

Else its checksum stands in its place.
"""

import ast
import functools
import hashlib
import re
import reprlib
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from numbers import Number
from pathlib import Path, PurePath
from typing import Any

Rule = Callable[[str], bool]  # may this string be shown?

QUOTED = r"""'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*["]"""
# Comments and docstrings are matched only to be skipped. Parsing a large project takes seconds.
_SOURCE_TOKEN = re.compile(rf"""\#.*|(?s:'{{3}}.*?'{{3}}|"{{3}}.*?"{{3}})|({QUOTED})|(\w+)""")
_KEY_IN_A_PATH = re.compile(rf"\[({QUOTED})\]")
_STAND_IN_IN_A_PATH = re.compile(r"([.\[])(<text-[0-9a-f]{8}>)")
SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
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


def is_source(file: str) -> bool:
    return file in _source_files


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
        syllables = SYLLABLE.findall(word)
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
