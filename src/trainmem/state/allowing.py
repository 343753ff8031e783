"""`--allow WHAT`: the known losses that a team accepts, for the audit and the watch.

WHAT lists carriers and paths, as the commands print them: `rng,ema.updates,state['best']`.
This imports no torch.
"""

import difflib
import re
from collections.abc import Collection, Iterable

from trainmem.errors import InputError
from trainmem.state.carriers import ORDER

NOISE = "noise"  # runs that do not agree bit for bit
_KINDS = (NOISE, *ORDER)
_WORD = re.compile(r"(?:\[[^\]]*\]|\([^)]*\)|[^,])+")  # a comma in brackets belongs to the path
_IN_BRACKETS = re.compile(r"\[[^\]]*\]|\([^)]*\)")
_NOT_IN_A_PATH = re.compile(r"[][();=*|+&]|^[-.]|\.$")


def parse_allowed(what: str | Iterable[str], verb: str = "allow") -> tuple[str, ...]:
    """The carriers and paths in `what`, each once."""
    text = what if isinstance(what, str) else ",".join(map(str, what))
    words: list[str] = []
    for word in map(str.strip, _WORD.findall(text)):
        if all(part in _KINDS for part in word.lower().split()):
            words += word.lower().split()
        elif _NOT_IN_A_PATH.search(_IN_BRACKETS.sub("_", word)):
            raise InputError(
                f"Cannot {verb} {word!r}. Put commas between paths, as a report prints them, and "
                f"any of: {', '.join(_KINDS)}."
            )
        else:
            words.append(word)
    return tuple(dict.fromkeys(words))


def allows_path(allowed: Iterable[str], path: str) -> bool:
    """Is `path` named, or an object that holds it? That accepts a doubt about it as well.

    A carrier's name never stands for a path, or `rng` would accept all that a variable of that
    name has lost.
    """
    paths = (word for word in allowed if word not in _KINDS)
    return any(path == word or path.startswith((f"{word}.", f"{word}[")) for word in paths)


def allows_loss(allowed: Collection[str], carriers: Iterable[str], path: str) -> bool:
    """Is a certain loss accepted? A generator that chose the rows is both rng and data."""
    return allows_path(allowed, path) or all(carrier in allowed for carrier in carriers)


def likely_typos(allowed: Iterable[str], paths: Collection[str]) -> list[str]:
    """A sentence for each word that covers none of `paths`, and is close to one or to a carrier.

    Any name may be a variable's, so a typo shows only beside what was found. It allows nothing.
    """
    sentences = []
    for word in allowed:
        if word in _KINDS or any(allows_path([word], path) for path in paths):
            continue
        if close := difflib.get_close_matches(word, [*paths, *_KINDS], n=1, cutoff=0.65):
            sentences.append(f"--allow {word} matches nothing here; did you mean {close[0]}?")
    return sentences
