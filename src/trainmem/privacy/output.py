"""What may be kept of the errors that a script raises, and of what it prints."""

import builtins
import dis
import re
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trainmem.privacy.credentials import masked_command, masked_output
from trainmem.privacy.strings import QUOTED, is_source, is_spelled, stand_in

_WORD = re.compile(r"\w+")
_NUMBER = re.compile(r"\d+(e\d*)?|nan|inf")
_FRAME = re.compile(r'^.*  File "(.+\.py)", line \d+, in [\w<>]+$', re.MULTILINE)


def shareable_output(text: str, command: Sequence[str]) -> str:
    """What a script printed, which may be rows of its data, for a folder that is sent to others.

    Numbers stay, and so do the words of the command, and of sources that it or a traceback names.
    """
    files = {*_FRAME.findall(text), *(word for word in command if word.endswith(".py"))}
    known = {*dir(builtins), *_WORD.findall("Traceback (most recent call last): File line in")}
    known.update(_WORD.findall(" ".join(masked_command(command))))
    for file in files:
        with suppress(OSError):
            source = Path(file).read_text(encoding="utf-8", errors="replace")
            known.update(_WORD.findall(source), _WORD.findall(file))

    def shown_word(match: re.Match[str]) -> str:
        return match[0] if match[0] in known or _NUMBER.fullmatch(match[0]) else stand_in(match[0])

    return _WORD.sub(shown_word, masked_output(text))


def error_text(error: BaseException) -> str:
    """Its type and its message, without what that quotes of the script's data."""
    message = str(error)
    if _is_raised_by_the_script(error):
        message = message if is_spelled(message) else stand_in(message)
    else:
        message = re.sub(rf"(?<!\w)b?({QUOTED})", _quotation, message)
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
    if last is None or not is_source(last.tb_frame.f_code.co_filename):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def traceback_text(error: BaseException) -> str:
    lines = traceback.format_tb(error.__traceback__)
    return "".join(["Traceback (most recent call last):\n", *lines, error_text(error), "\n"])
