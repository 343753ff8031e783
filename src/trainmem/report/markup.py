"""A result's plain sentences as HTML, with what a user would type set as code."""

import re
from itertools import groupby
from textwrap import dedent

from markupsafe import Markup, escape

_VALUE = r"\d+(?:\.\d+)?\b|'[^']*'|\w+(?:[,.]\w+|\[[^\]]*\])+|(?:rng|data|noise|average|scaler)\b"
_CODE = re.compile(
    "|".join(
        (
            r"`([^`]+)`",
            r"^trainmem .* -- .*|(?<=: )trainmem .* -- .*",  # a whole command ends its line
            r"\btrainmem (?:audit|watch|measure|report|stream|diff)\b",
            rf"(?<![\w-])--[a-z][\w-]*(?: (?:{_VALUE}))?",
            r"(?<![\w./-])[\w./-]+\.py:\d+",
            r"\b[A-Za-z_][\w.]*\([\w=.]*\)",
            r"\b(?:load_)?state_dict\b",
            r"\b[a-z]\w*=(?:'\w*'|\d+(?:\.\d+)?(?:e-?\d+)?|\w+\b(?![.(]\w|\())?",
        )
    )
)


def inline(text: str) -> Markup:
    parts, done = [], 0
    for match in _CODE.finditer(text):
        parts += [escape(text[done : match.start()]), _tagged("code", match[1] or match[0])]
        done = match.end()
    return Markup().join([*parts, text[done:]])


def paragraphs(text: str) -> Markup:
    """Each line is a paragraph, and indented lines together are one block of code."""
    blocks = []
    for is_code, lines in groupby(text.splitlines(), lambda line: line.startswith(" ")):
        if is_code:
            blocks.append(_tagged("pre", dedent("\n".join(lines))))
        else:
            blocks += [_paragraph(line) for line in lines]
    return Markup("\n").join(blocks)


def _paragraph(line: str) -> Markup:
    if line.startswith(("Fix: ", "Usual fix: ")):
        return Markup('<p class="fix">{}</p>').format(inline(line))
    return _tagged("p", inline(line))


def _tagged(tag: str, content: str) -> Markup:
    return Markup("<{0}>{1}</{0}>").format(tag, content)
