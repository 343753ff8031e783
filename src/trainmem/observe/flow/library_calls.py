"""Follow labels through a call expression, whose callee may be a library's."""

import ast
import functools
import random
from dataclasses import replace
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

from trainmem.observe.discovery.access_paths import attributes
from trainmem.observe.discovery.kinds import kind_of
from trainmem.observe.flow import library
from trainmem.observe.flow.calls import UsersCalls
from trainmem.observe.flow.memory import CONTENTS, is_mutable, is_trained, live_value
from trainmem.observe.flow.source import last_name
from trainmem.observe.flow.values import (
    MOST_OBJECTS,
    NOTHING,
    Bound,
    Function,
    Labels,
    NewGenerator,
    Super,
    Value,
    constant,
    derived,
    display,
    either,
    repeated,
)

_CALLABLES = (Function, Bound, FunctionType, MethodType, functools.partial)
_DEEPEST = 3  # from a library's object to a function of the user's that it holds


class Calls(UsersCalls):
    def evaluate_call(self, node: ast.Call) -> Value:
        name = last_name(node.func)
        if isinstance(node.func, ast.Attribute):
            receiver = self.evaluate(node.func.value)
            callee = self.attribute(receiver, name)
        else:
            callee = self.evaluate(node.func)
            receiver = NOTHING
        arguments, keywords = self._arguments(node)
        self.line = node.lineno
        results = [self.call(item, arguments, keywords) for item in callee.objects]
        self.line = node.lineno
        if results and all(results):
            return either(filter(None, results)).with_labels(callee.labels - receiver.labels)
        if isinstance(node.func, ast.Name) and not callee.objects:
            builtin = self._builtin(name, arguments)
            if builtin is not None:
                return builtin
        if isinstance(node.func, ast.Name) and callee.objects:
            receiver = _owner_of(callee.objects[0])
        result = self._library_call(node, name, receiver, arguments, keywords)
        return either([result, *filter(None, results)]).with_labels(callee.labels - receiver.labels)

    def _arguments(self, node: ast.Call) -> tuple[list[Value], dict[str, Value]]:
        arguments: list[Value] = []
        unpacked: list[Value] = []
        for part in node.args:
            value = self.evaluate(part)
            (unpacked if unpacked or isinstance(part, ast.Starred) else arguments).append(value)
        keywords = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            if keyword.arg:
                keywords[keyword.arg] = value
            else:
                unpacked.append(self.values_in(value))
        return arguments, keywords | ({"*": either(unpacked)} if unpacked else {})

    def _builtin(self, name: str, arguments: list[Value]) -> Value | None:
        """Those through which objects keep their identity."""
        if name == "super":
            after = self.evaluate(ast.Name("__class__")).constant
            return constant(Super(self.names.first_argument, after))
        if not arguments:
            return None
        first, *others = arguments
        if name == "zip":
            return _over(arguments, display(map(self.elements, arguments)))
        if name == "enumerate":
            counter = replace(derived([Value(first.labels), *others]), restarts=True)
            return _over([first], display([counter, self.elements(first)]))
        if name == "range":
            return repeated(replace(derived(arguments), restarts=True))
        if name == "next":
            return self.elements(first)
        if name == "len":
            return self.call_method(first, "__len__", [], {}) or Value(first.labels - self.copies)
        if name in ("getattr", "setattr") and others:
            return self._by_name(name, first, *others[:2])
        return None

    def _by_name(self, builtin: str, base: Value, name: Value, value: Value | None = None) -> Value:
        keys = [key for key in name.objects if type(key) is str]
        if builtin == "getattr":
            found = [self.attribute(base, key) for key in keys] or [Value(self.memory.inside(base))]
            return either([*found, *([value] if value else [])])
        for key in keys:
            self.store_in(base, key, value or NOTHING, surely=len(keys) == 1)
        return NOTHING

    def _library_call(
        self,
        node: ast.Call,
        name: str,
        receiver: Value,
        arguments: list[Value],
        keywords: dict[str, Value],
    ) -> Value:
        inputs = [*arguments, *keywords.values()]
        is_function = any(isinstance(item, ModuleType) for item in receiver.objects)
        is_function |= isinstance(node.func, ast.Name)
        if library.OUTPUT.fullmatch(name):
            return derived([receiver, *inputs])  # which is also right for a logarithm
        if name in library.MAKES_A_GENERATOR:
            return replace(derived(inputs), objects=(NewGenerator(),))
        if (part := self._part_of(name, receiver, arguments)) is not None:
            return part
        passed = derived([*inputs, *self._call_back(inputs)])
        whole = name in library.COPIES or bool(library.SAVES.fullmatch(name))
        for value in inputs:
            passed = passed.with_labels(self.memory.inside(value, whole=whole))
        result = derived([passed, receiver]).with_labels(
            self._draw(name, receiver, inputs, passed, "generator" in keywords)
        )
        self._see_effects(name, receiver, inputs, passed)
        changes_its_argument = name == "shuffle" or (is_function and name.endswith("_"))
        if changes_its_argument and arguments:  # as clip_grad_norm_ does
            self.add_to(node.args[0], arguments[0], result)
        if is_function or not isinstance(node.func, ast.Attribute):
            return result
        return self._method(node.func.value, name, receiver, passed, result)

    def _part_of(self, name: str, receiver: Value, arguments: list[Value]) -> Value | None:
        """For calls that only hand out the objects that are in a container."""
        is_container = not any(isinstance(item, ModuleType) for item in receiver.objects)
        if name in library.COLLECTIONS and arguments:
            return _over(arguments, self.elements(arguments[0]))
        if not is_container:
            return None
        if name in ("parameters", "buffers"):
            return repeated(Value(receiver.labels, trained=True))
        if name in ("named_parameters", "named_buffers"):
            return repeated(display([NOTHING, Value(receiver.labels, trained=True)]))
        if name == "values":
            return repeated(self.values_in(receiver))
        if name == "items":
            return repeated(display([self.elements(receiver), self.values_in(receiver)]))
        if name == "get" and arguments:
            self.looked_up |= receiver.labels
            return either([self.item(receiver, arguments[0]), *arguments[1:], NOTHING])
        if name in ("to", "eval", "train", "cuda", "cpu", "detach") and receiver.trained:
            return replace(receiver, known=False)
        return None

    def _call_back(self, inputs: list[Value]) -> list[Value]:
        """A library calls the functions that it is handed, such as a closure or a hook."""
        others = derived(inputs)
        functions = (item for value in inputs for item in value.objects if type(item) in _CALLABLES)
        return [self.call(function, [], {"*": others}) or NOTHING for function in functions]

    def _draw(
        self, name: str, receiver: Value, inputs: list[Value], passed: Value, is_given: bool
    ) -> Labels:
        """The labels of the generators that this call draws from. One that it seeds loses them."""
        named = [
            item for value in (receiver, *inputs) for item in value.objects if _is_generator(item)
        ]
        owners = [] if is_given else receiver.objects or [None]
        generators = named or [library.global_generator(owner, name) for owner in owners]
        labels: Labels = frozenset()
        for generator in generators:
            if generator is None or type(generator) is NewGenerator:
                continue
            if library.SEEDS.fullmatch(name):
                seed = Value(passed.labels - self.memory.read(generator, CONTENTS).labels)
                self.store(generator, CONTENTS, seed, surely=True)
                continue
            state = self.memory.read(generator, CONTENTS)
            labels |= state.labels
            if not library.READ_ONLY.fullmatch(name):
                self.changed_in_place |= state.labels
                self.updated |= self.deciders  # what is drawn once is no cache
                self.memory.write(
                    generator, CONTENTS, Value(self.deciders), self.line, surely=False
                )
        return labels

    def _see_effects(self, name: str, receiver: Value, inputs: list[Value], passed: Value) -> None:
        if name in library.GRADIENTS or (name == "step" and not receiver.objects):
            self.changes_training(receiver.labels | passed.labels)
        elif name in library.ENDS:
            self.reach(self.deciders, "branch")
        elif library.SAVES.fullmatch(name):
            self.saved |= passed.labels | self.memory.inside(receiver)
            self.reach(passed.labels & self.copies, "save")
            self.moved_by_a_save |= self.memory.changed()
            # A log may be dumped too. A checkpoint holds something that training has made.
            if name != "dump" or passed.learned:
                self.reach(self.deciders, "save")
        elif name in library.REMOVES and not any(
            isinstance(item, list | set) for item in receiver.objects
        ):
            self.reach(self.deciders, "save")
        elif name in ("state_dict", "deepcopy") and any(v.trained for v in (receiver, *inputs)):
            self.reach(self.deciders, "save")  # as when the best weights are kept in memory

    def _method(
        self, node: ast.expr, name: str, receiver: Value, passed: Value, result: Value
    ) -> Value:
        """`node` names the receiver, and `passed` is all that its arguments hold."""
        if any(map(_is_generator, receiver.objects)):
            return replace(result, objects=receiver.objects) if name == "manual_seed" else result
        in_place = name.endswith("_") and not name.endswith("__")
        if name in library.OVERWRITES or name in library.EMPTIES:
            self._overwrite(node, receiver, passed)
        elif in_place or (name in library.ADDS and self._is_plain(receiver)):
            self.reach(receiver.labels & self.copies, "training")
            added = derived([passed, result]) if in_place else passed
            self.add_to(node, receiver, added, appends=name == "append")
        elif name in ("pop", "popleft"):
            self.add_to(node, receiver, NOTHING)
        elif not self._is_plain(receiver):
            return result.with_labels(self.method_of_object(name, receiver, passed))
        return result.with_labels(self.memory.inside(receiver))

    def _is_plain(self, receiver: Value) -> bool:
        """Is it data, such as a list or a tensor, and not an object with a behaviour of its own?"""
        return not any(_is_object(item) for item in receiver.objects)

    def _overwrite(self, node: ast.expr, receiver: Value, passed: Value) -> None:
        copies = receiver.labels & self.copies
        if receiver.trained and not copies:
            self.changes_training(passed.labels)
        self.reach(self.deciders if receiver.trained else frozenset(), "branch")
        self.changed_in_place |= receiver.labels
        self.overwritten |= copies
        self.memory.forget(copies)
        for item in filter(is_mutable, receiver.objects if not receiver.trained else ()):
            for key in (CONTENTS, *self.memory.marked_in(item)):
                self.memory.write(
                    item, key, passed.with_labels(self.deciders), self.line, surely=True
                )
        if self._is_plain(receiver) and not receiver.trained:
            self.assign(node, replace(passed, objects=receiver.objects))

    def method_of_object(self, name: str, receiver: Value, passed: Value) -> Labels:
        """Of a library's optimizer, scheduler, average, metric or progress bar.

        Returns the labels that the object holds.
        """
        inside = receiver.labels
        for item in receiver.objects:
            # A method that the user's class inherits knows nothing of the attributes that it adds.
            if name == "state_dict" or _is_a_schedule(item) or not self.memory.is_users(type(item)):
                inside |= self.memory.inside(live_value(item))
                keys = self.memory.marked_in(item) if name not in library.OF_ANY_MODULE else []
                inside |= derived(self.memory.read(item, key) for key in keys).labels
        if library.READ_ONLY.fullmatch(name):
            return inside
        hooks = [hook for item in receiver.objects for hook in self._held_hooks(item)]
        inside |= derived(self.call(hook, [], {"*": passed}) or NOTHING for hook in hooks).labels
        self.changed_in_place |= inside
        if any(map(_is_a_schedule, receiver.objects)):
            self.reach(inside, "schedule")
            self.changes_training(passed.labels)
        elif any(map(_takes_part_in_training, receiver.objects)):
            self.changes_training(inside | passed.labels)
        else:
            added = passed.with_labels(self.deciders)
            for item in filter(is_mutable, receiver.objects):
                self.memory.write(item, CONTENTS, added, self.line, surely=False)
        return inside

    def _held_hooks(self, item: Any, depth: int = _DEEPEST) -> list[Any]:
        """The user's functions that a library's object calls, as a scheduler does its lambda."""
        if type(item) in _CALLABLES:
            return [item]
        if kind_of(item) == "scheduler" and self.memory.is_users(type(item)):
            held = [
                Bound(hook, (live_value(item),))
                for name, hook in self.hooks_of(item)
                if name == "get_lr"
            ]
        else:
            held = []
        if depth and type(item) is list:
            held += [
                hook for inner in item[:MOST_OBJECTS] for hook in self._held_hooks(inner, depth - 1)
            ]
        elif depth and (depth == _DEEPEST or kind_of(item) == "scheduler"):
            held += [
                hook
                for inner in attributes(item).values()
                for hook in self._held_hooks(inner, depth - 1)
            ]
        return held


def _over(iterables: list[Value], element: Value) -> Value:
    """A loop over it has as many rounds as one over those, whatever its elements hold."""
    return replace(repeated(element), labels=derived(iterables).labels)


def _owner_of(function: Any) -> Value:
    """For a function that was imported by name, as `shuffle` may be: what it draws from."""
    owner = function.__self__ if type(function) in (MethodType, type(len)) else None
    for module in (random, np.random):
        if owner is not None and owner is module.random.__self__:
            return live_value(module)
    return live_value(owner) if _is_generator(owner) else NOTHING


def _is_a_schedule(item: Any) -> bool:
    """A scheduler, or a wrapper around one."""
    held = (item, *attributes(item).values())
    return any(_is_object(value) and kind_of(value) == "scheduler" for value in held)


def _is_generator(item: Any) -> bool:
    return type(item) is NewGenerator or (_is_object(item) and kind_of(item) == "generator")


def _is_object(item: Any) -> bool:
    module = type(item).__module__
    is_data = module.startswith(("trainmem.", "builtins", "collections")) or module == "numpy"
    return not (is_data or issubclass(type(item), Tensor))


def _takes_part_in_training(item: Any) -> bool:
    """A metric is a module too, but has no weights. An average holds what it acts on."""
    if issubclass(type(item), nn.Module):
        return next(item.parameters(), None) is not None
    held = attributes(item).values()
    lists = (value for value in held if type(value) is list and value)
    holds_tensors = any(issubclass(type(value[0]), Tensor) for value in lists)
    is_data = issubclass(type(item), Sampler | Dataset)
    return is_trained(item) or is_data or holds_tensors or any(map(is_trained, held))
