"""What the three parts of the interpreter share: the path that is followed, and what it has met."""

import ast
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from trainmem.observe.discovery.frames import shown_line
from trainmem.observe.flow.memory import Memory, State
from trainmem.observe.flow.source import Body
from trainmem.observe.flow.values import Function, Labels, Namespace, Value
from trainmem.observe.places import Reach, Sink

_MOST_SECONDS = 15  # of CPU time; an ordinary script takes a small part of one
_SINKS = get_args(Sink)
Jump = Literal["return", "break", "continue"]


class TooLong(Exception):
    """The script has more code than can be followed in a few seconds."""


@dataclass
class Call:
    """One call of a function of the user's, while it is followed."""

    names: Namespace
    results: list[Value] = field(default_factory=list)  # returned or yielded
    # For each kind of jump: the states in which it was made, and the labels that decided on it.
    jumps: dict[Jump, list[State]] = field(default_factory=lambda: defaultdict(list))
    deciders: dict[Jump, Labels] = field(default_factory=lambda: defaultdict(frozenset))


class Machine(ABC):
    def __init__(self) -> None:
        self.memory = Memory()
        self.calls: list[Call] = []
        self.line = 0
        self.read_here: Labels = frozenset()  # by the value that is being stored, as in `n = n + 1`
        self._conditions: Labels = frozenset()
        self._deadline = time.thread_time() + _MOST_SECONDS
        self._modules: dict[int, Namespace] = {}
        self.running: dict[Any, Namespace] = {}  # by code: the variables of each running frame
        self.closures: dict[Any, Namespace] = {}  # by function
        self.entered: list[Any] = []  # the functions that are being followed, against recursion
        self.followed_hooks: set[Any] = set()  # functions of libraries that are read all the same
        self.files: set[str] = set()  # that were read
        # What the caller says of the labels.
        self.positions: Labels = frozenset()
        self.copies: Labels = frozenset()  # of the weights, so that any use of one counts
        self.stepped: set[int] = set()  # the ids of the parameters that some optimizer holds
        self.moving: set[Any] = set()  # the locations of the variables that training changes
        # By file and line: a label for what is computed there, and whether only by its calls.
        self.sources: dict[tuple[str, int], tuple[str, bool]] = {}
        # What was found.
        self.met: set[str] = set()  # the labels of the sources that were come across
        self.sinks: dict[str, set[Sink]] = defaultdict(set)  # all that each label reaches
        self.reached: dict[str, Reach] = {}
        self.saved: set[str] = set()
        self.moved_by_a_save: set[str] = set()  # may hold another value when the script saves
        self.overwritten: set[str] = set()
        self.changed_in_place: set[str] = set()
        self.looked_up: set[str] = set()  # tested for being there, as a cache is
        self.filled: set[str] = set()  # stored to because of such a test, with nothing learned
        self.updated: set[str] = set()  # stored to in any other way

    @property
    def names(self) -> Namespace:
        return self.calls[-1].names

    @property
    def deciders(self) -> Labels:
        """The labels that decide whether the current line runs."""
        jumped = (labels for call in self.calls for labels in call.deciders.values())
        return self._conditions.union(*jumped)

    @contextmanager
    def decided_by(self, labels: Labels) -> Iterator[None]:
        before = self._conditions
        self._conditions |= labels
        try:
            yield
        finally:
            self._conditions = before

    def visit(self, node: ast.AST) -> None:
        self.line = getattr(node, "lineno", self.line)
        if isinstance(node, ast.stmt) and time.thread_time() > self._deadline:
            raise TooLong("The script has too much code to follow.")

    def module_names(self, live: dict[str, Any], file: str) -> Namespace:
        return self._modules.setdefault(id(live), Namespace(live, file))

    def reach(self, labels: Labels, sink: Sink) -> None:
        for label in labels:
            self.sinks[label].add(sink)
            known = self.reached.get(label)
            if known is None or _SINKS.index(sink) < _SINKS.index(known.sink):
                file = self.names.file
                self.reached[label] = Reach(sink, shown_line(file, self.line) if file else None)

    def changes_training(self, labels: Labels) -> None:
        """The current line does, with values that have these labels."""
        self.reach(labels, "training")
        self.reach(self.deciders, "branch")

    @abstractmethod
    def evaluate(self, node: ast.expr) -> Value: ...

    @abstractmethod
    def attribute(self, base: Value, name: str) -> Value: ...

    @abstractmethod
    def elements(self, iterable: Value) -> Value: ...

    @abstractmethod
    def assign(self, target: ast.expr, value: Value, *, surely: bool = True) -> None: ...

    @abstractmethod
    def call(self, callee: Any, arguments: list[Value], keywords: dict[str, Value]) -> Value | None:
        """None if the callee is not the user's code."""

    @abstractmethod
    def evaluate_call(self, node: ast.Call) -> Value: ...

    @abstractmethod
    def define(self, node: ast.FunctionDef | ast.Lambda) -> Function: ...

    @abstractmethod
    def run_function(self, body: Body, names: Namespace, line: int | None = None) -> Value:
        """From its start, or else from this line. Returns what it returns or yields."""
