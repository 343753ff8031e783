"""Which variables does the script compute with? One that is only added to or printed is tried last.

This orders the repairs, and is never part of a finding.
"""

import ast
import functools
import linecache
import sys
from collections.abc import Iterator

from trainmem.observe.discovery.access_paths import Scope
from trainmem.observe.discovery.frames import module_of, stack

_OUTPUT_CALLS = ("print", "info", "debug", "warning", "log", "write", "add_scalar", "append")


def names_in_use(scope: Scope) -> set[str]:
    """The variables, attributes and string keys that the user's source files read."""
    files = {frame.f_code.co_filename for frame in stack() if scope.is_users(module_of(frame))}
    modules = (module for name, module in list(sys.modules.items()) if scope.is_users(name))
    files.update(str(vars(module).get("__file__")) for module in modules)
    return {name for file in files for name in _read_in(file)}


@functools.cache
def _read_in(file: str) -> frozenset[str]:
    try:
        return frozenset(_reads(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError, RecursionError):
        return frozenset()


def _reads(node: ast.AST) -> Iterator[str]:
    called = getattr(node, "func", None)
    if isinstance(node, ast.JoinedStr) or (called and _name(called) in _OUTPUT_CALLS):
        return
    if isinstance(getattr(node, "ctx", None), ast.Load) and (name := _name(node)):
        yield name
    for child in ast.iter_child_nodes(node):
        yield from _reads(child)


def _name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return str(node.slice.value)
    return getattr(node, "attr", None) or getattr(node, "id", None)
