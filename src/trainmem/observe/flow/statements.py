"""Follow labels through statements, along every path that the script could take."""

import ast
import functools
from collections.abc import Callable
from dataclasses import replace

from trainmem.observe.flow import arithmetic, source
from trainmem.observe.flow.library_calls import Calls
from trainmem.observe.flow.machine import Call, Jump
from trainmem.observe.flow.memory import CONTENTS, State, is_mutable
from trainmem.observe.flow.source import Body
from trainmem.observe.flow.values import NOTHING, Namespace, Value, constant, derived, either

_MOST_ROUNDS = 3  # of a loop; a label that takes more to arrive is passed on in a ring of variables
Path = Callable[[], bool]  # follows some statements, and says whether their end is reached


class Interpreter(Calls):
    """Each method for a statement returns whether the one after it can be reached."""

    returned: Value | None = None  # by the frame inside the one that is followed next

    def run_function(self, body: Body, names: Namespace, line: int | None = None) -> Value:
        self.calls.append(call := Call(names))
        self.files.add(names.file)
        if line is not None:
            self._run([node for node in body if isinstance(node, ast.Global | ast.Nonlocal)])
        ends = self._run(body) if line is None else self._resume(body, line)
        self._merge(call.jumps["return"], ends)
        self.calls.pop()
        return either(call.results).with_labels(call.deciders["return"])

    def _run(self, body: Body) -> bool:
        for statement in body:
            self.visit(statement)
            handler = getattr(self, f"_on_{type(statement).__name__}", None)
            if handler and handler(statement) is False:
                return False
        return True

    def _merge(self, states: list[State], reached: bool) -> bool:
        """Go on from any of these states, and from the current one if it is `reached`."""
        states = [*states, self.memory.state] if reached else states
        if states:
            self.memory.state = self.memory.joined(states)
        return bool(states)

    def one_of(self, paths: list[Path]) -> bool:
        start = self.memory.state
        ends = []
        for path in paths:
            self.memory.state = dict(start)
            if path():
                ends.append(self.memory.state)
        return self._merge(ends, reached=False)

    # From the middle of a function

    def _resume(self, body: Body, line: int) -> bool:
        """Follow the rest of this block, from the statement that holds the line."""
        at = source.index_at(body, line)
        if at is None:
            return self._run(body)  # a generator that has not started
        statement = body[at]
        block = source.block_at(statement, line)
        if isinstance(statement, ast.For | ast.While) and block is not statement.orelse:
            goes_on = self._resume_loop(statement, line)
        elif block is not None:
            goes_on = self._resume(block, line)
            goes_on = self._run(getattr(statement, "finalbody", [])) and goes_on
        else:
            goes_on = self._finish(statement)
        return goes_on and self._run(body[at + 1 :])

    def _finish(self, statement: ast.stmt) -> bool:
        """The statement that is running. If it waits for a function of the user's, that is done."""
        returned = self.returned
        self.returned = None
        if returned is None or not isinstance(statement, ast.Expr | ast.Assign | ast.Return):
            return self._run([statement])
        if isinstance(statement, ast.Return):
            return self._leave("return", returned)
        for target in getattr(statement, "targets", ()):
            self.assign(target, returned)
        return True

    def _resume_loop(self, loop: ast.For | ast.While, line: int) -> bool:
        if isinstance(loop, ast.While):
            return self._loop(loop, lambda: self.evaluate(loop.test), line)
        counter = _counter_of(loop)
        running = self.evaluate(counter) if counter else NOTHING
        now = next((item for item in running.objects if type(item) is int), None)
        if counter and _is_call_of(loop.iter, "range"):
            self._see_remaining(loop, running)

        def advance() -> Value:
            # Its iterator is out of reach. What it yields is checked by the batches' checksums.
            self.assign(loop.target, NOTHING)
            if counter:
                self.assign(counter, Value(running.labels, offset=running.offset, above=now))
            return NOTHING

        return self._loop(loop, advance, line)

    def _see_remaining(self, loop: ast.For, counter: Value) -> None:
        """A loop over `range` must have as many rounds left in both runs."""
        assert isinstance(loop.iter, ast.Call)
        if any(isinstance(node, ast.Break | ast.Return) for node in source.nodes_of(loop.body)):
            return
        start = len(self.memory.reads)
        stop = self.evaluate(loop.iter.args[min(1, len(loop.iter.args) - 1)])
        # The bound was worked out before the loop, so it holds only if its variables stand still.
        if self.moving.isdisjoint(self.memory.reads[start:]):
            left = arithmetic.binary(ast.Sub(), stop, counter)
            self.reach(left.labels if left.offset else frozenset(), "length")

    # Loops

    def _on_For(self, loop: ast.For) -> bool:
        iterable = self.evaluate(loop.iter)
        element = self.elements(iterable)

        def advance() -> Value:
            self.assign(loop.target, element)
            return Value(iterable.labels - self.copies)

        return self._loop(loop, advance)

    def _on_While(self, loop: ast.While) -> bool:
        return self._loop(loop, lambda: self.evaluate(loop.test))

    def _loop(
        self, loop: ast.For | ast.While, advance: Callable[[], Value], line: int | None = None
    ) -> bool:
        """`advance` begins a round, and returns what decides whether there is one."""
        call = self.calls[-1]
        outer = {
            jump: (call.jumps.pop(jump, []), call.deciders.pop(jump, frozenset()))
            for jump in _IN_A_LOOP
        }

        def end_round(reached: bool) -> bool:
            call.deciders.pop("continue", None)
            return self._merge(call.jumps.pop("continue", []), reached)

        def one_round() -> bool:
            with self.decided_by(advance().labels):
                return end_round(self._run(loop.body))

        # A loop is taken to run at least once, so that it can overwrite a copy of the weights.
        goes_on = one_round() if line is None else end_round(self._resume(loop.body, line))
        if goes_on:
            self.repeat(one_round)
        if isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant):
            goes_on = False  # only a break leaves it
        goes_on = self._merge(call.jumps.pop("break", []), goes_on and self._run(loop.orelse))
        for jump, (states, deciders) in outer.items():
            call.jumps[jump] = states
            call.deciders[jump] = deciders
        return goes_on

    def repeat(self, one_round: Path) -> None:
        """Follow any number of further rounds, which may be none."""
        ends = [self.memory.state]
        for _ in range(_MOST_ROUNDS):
            before = self._summary()
            self.memory.state = dict(self.memory.state)
            if not one_round():
                break
            ends.append(self.memory.state)
            if len(ends) > 2:  # the first of them starts from a state that never comes again
                self.memory.state = self.memory.joined(ends[1:])
            if self._summary() == before:
                break
        self.memory.state = self.memory.joined(ends)

    def _summary(self) -> object:
        """What has to settle before a loop is understood."""
        state = self.memory.state
        return {at: (value.labels, value.known) for at, value in state.items()}, self.deciders

    # Other statements

    def _on_If(self, node: ast.If) -> bool:
        truth = arithmetic.truth(test := self.evaluate(node.test))
        if truth is not None:
            return self._run(node.body if truth else node.orelse)
        with self.decided_by(test.labels - self.copies):
            return self._one_body_of([node.body, node.orelse])

    def _on_Match(self, node: ast.Match) -> bool:
        with self.decided_by(self.evaluate(node.subject).labels):
            return self._one_body_of([*(case.body for case in node.cases), []])

    def _one_body_of(self, bodies: list[Body]) -> bool:
        return self.one_of([functools.partial(self._run, body) for body in bodies])

    def _on_With(self, node: ast.With) -> bool:
        for item in node.items:
            value = self.evaluate(item.context_expr)
            if item.optional_vars:
                self.assign(item.optional_vars, derived([value]))
        return self._run(node.body)

    def _on_Try(self, node: ast.Try) -> bool:
        bodies = [node.body + node.orelse, *(handler.body for handler in node.handlers)]
        goes_on = self._one_body_of(bodies)
        return self._run(node.finalbody) and goes_on

    def _on_Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _on_Assign(self, node: ast.Assign) -> None:
        start = len(self.memory.reads)
        value = self.evaluate(node.value)
        self.read_here = self.memory.labels_read(start)
        for target in node.targets:
            self.assign(target, value)
        self.read_here = frozenset()

    def _on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.evaluate(node.value))

    def _on_AugAssign(self, node: ast.AugAssign) -> None:
        old = self.evaluate(node.target)
        value = arithmetic.binary(node.op, old, change := self.evaluate(node.value))
        self.reach(old.labels & self.copies, "training")
        self.updated |= old.labels
        if old.trained:
            self.changes_training(change.labels)
        for item in filter(is_mutable, old.objects):
            self.store(item, CONTENTS, change, surely=False)
        self.assign(node.target, replace(value, trained=old.trained))

    def _on_FunctionDef(self, node: ast.FunctionDef) -> None:
        self.store(self.names, node.name, constant(self.define(node)), surely=True)

    def _on_Global(self, node: ast.Global) -> None:
        self.names.declared |= dict.fromkeys(node.names, self.names.module or self.names)

    def _on_Nonlocal(self, node: ast.Nonlocal) -> None:
        for name in node.names:
            names = self.names.outer
            while names and names.outer and not self.memory.has(names, name):
                names = names.outer
            self.names.declared[name] = names or self.names

    def _on_Return(self, node: ast.Return) -> bool:
        return self._leave("return", self.evaluate(node.value) if node.value else None)

    def _on_Break(self, node: ast.Break) -> bool:
        return self._leave("break")

    def _on_Continue(self, node: ast.Continue) -> bool:
        return self._leave("continue")

    def _on_Raise(self, node: ast.Raise) -> bool:
        self.reach(self.deciders, "branch")
        return False

    def _leave(self, jump: Jump, result: Value | None = None) -> bool:
        call = self.calls[-1]
        call.deciders[jump] |= self.deciders
        call.jumps[jump].append(self.memory.state)
        self.memory.state = dict(self.memory.state)
        if result is not None:
            call.results.append(result)
        return False


_IN_A_LOOP: tuple[Jump, ...] = ("break", "continue")


def _is_call_of(node: ast.expr, name: str) -> bool:
    return isinstance(node, ast.Call) and source.last_name(node.func) == name and bool(node.args)


def _counter_of(loop: ast.For) -> ast.expr | None:
    """The variable that counts its rounds, if it has one."""
    if isinstance(loop.target, ast.Name):
        return loop.target
    counts = any(
        _is_call_of(node, "enumerate") for node in ast.walk(loop.iter) if isinstance(node, ast.expr)
    )
    return loop.target.elts[0] if counts and isinstance(loop.target, ast.Tuple) else None
