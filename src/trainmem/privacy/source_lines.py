"""A script's own lines, for a page that others may see.

A secret can stand in any string or comment, under any name. So comments go, and a string stays
only if it is a key, a file's name or a word of torch's.
"""

import ast
import re
import warnings
from collections.abc import Iterator

from trainmem.privacy.credentials import MASK, is_credential, masked_data
from trainmem.privacy.strings import looks_like_a_name

_PLAIN_WORDS = frozenset({"", "cpu", "cuda", "r", "rb", "w", "wb", "/", "__main__"})
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pkl", ".json", ".npz", ".tmp")
_LEAST_PIN = 100
_LOGS_IN = re.compile(r"log_?in|authenticate|connect", re.IGNORECASE)


def masked_source(source: str) -> list[str]:
    """The lines of a Python file, each under its own number. Raises SyntaxError."""
    lines = [line.encode() for line in source.split("\n")]  # ast counts columns in bytes
    literals = _private_literals(parsed(source), names_a_secret=False)
    for node in sorted(literals, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        masked = lines[first][: node.col_offset] + f'"{MASK}"'.encode()
        masked += lines[last][node.end_col_offset :]
        lines[first : last + 1] = [masked, *[b""] * (last - first)]
    # No string that is left holds a "#", so that begins a comment.
    return list(masked_data([line.decode().partition("#")[0].rstrip() for line in lines]))


def parsed(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the script's own run has given them
        return ast.parse(source)


def _private_literals(parent: ast.AST, names_a_secret: bool) -> Iterator[ast.expr]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Constant | ast.JoinedStr):
            if _is_private(node, parent, names_a_secret):
                yield node
        elif isinstance(node, ast.stmt):
            yield from _private_literals(node, _names_a_secret(node))
        else:
            yield from _private_literals(node, names_a_secret)


def _names_a_secret(node: ast.AST) -> bool:
    """In the statement itself, and not in the block below it."""
    for field in ("id", "attr", "arg", "value"):
        name = getattr(node, field, None)
        if isinstance(name, str) and (is_credential(name) or _LOGS_IN.search(name)):
            return True
    parts = (part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.stmt))
    return any(map(_names_a_secret, parts))


def _is_private(node: ast.Constant | ast.JoinedStr, parent: ast.AST, names_a_secret: bool) -> bool:
    if isinstance(node, ast.JoinedStr):
        # What stands between the braces counts too, since it may hold a string.
        return names_a_secret or not _is_a_file(re.sub(r"[{}:]", "", ast.unparse(node)[2:-1]))
    if not isinstance(node.value, str | bytes):
        return names_a_secret and isinstance(node.value, int) and node.value >= _LEAST_PIN
    if names_a_secret or isinstance(node.value, bytes):
        return True
    if node.value in _PLAIN_WORDS:
        return False
    if _is_a_key(node, parent):
        return not looks_like_a_name(node.value)
    return not _is_a_file(node.value)


def _is_a_key(node: ast.expr, parent: ast.AST) -> bool:
    if isinstance(parent, ast.Dict):
        return node in parent.keys
    if isinstance(parent, ast.Compare):
        return node is parent.left and isinstance(parent.ops[0], ast.In | ast.NotIn)
    if isinstance(parent, ast.Call):
        return getattr(parent.func, "attr", "") in ("get", "pop") and node in parent.args[:1]
    return isinstance(parent, ast.Subscript) and node is parent.slice


def _is_a_file(text: str) -> bool:
    return text.endswith(_SUFFIXES) and looks_like_a_name(text.replace("*", ""))
