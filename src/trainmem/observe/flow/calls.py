"""Follow labels through calls: into the user's functions, and past those of libraries."""

import ast
import functools
import inspect
from dataclasses import replace
from types import FunctionType, GeneratorType, MethodType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from trainmem.observe.discovery.access_paths import attributes, variables
from trainmem.observe.discovery.frames import is_local
from trainmem.observe.flow import source
from trainmem.observe.flow.expressions import Expressions
from trainmem.observe.flow.library import loader_parts, shuffling_generator
from trainmem.observe.flow.memory import CONTENTS, live_value
from trainmem.observe.flow.values import (
    MOST_OBJECTS,
    NOTHING,
    Bound,
    Function,
    Instance,
    Namespace,
    Repeated,
    Value,
    constant,
    derived,
    either,
    repeated,
)
from trainmem.observe.frameworks import declares_state

_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")
_DEEPEST = 25  # calls inside calls; only a recursion goes further


class UsersCalls(Expressions):
    def define(self, node: ast.FunctionDef | ast.Lambda) -> Function:
        parameters = node.args
        positional = [*parameters.posonlyargs, *parameters.args]
        pairs = [
            *zip(reversed(positional), reversed(parameters.defaults), strict=False),
            *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
        ]
        defaults = {name.arg: self.evaluate(default) for name, default in pairs if default}
        self.names.captured = True
        return Function(node, self.names, defaults)

    def call(self, callee: Any, arguments: list[Value], keywords: dict[str, Value]) -> Value | None:
        kind = type(callee)
        if kind is Function:
            return self._enter(callee, arguments, keywords)
        if kind is Bound:
            keywords = callee.keywords | keywords
            return self.call(callee.function, [*callee.arguments, *arguments], keywords)
        if kind is MethodType:
            return self.call(callee.__func__, [live_value(callee.__self__), *arguments], keywords)
        if issubclass(kind, functools.partial):
            return self.call(self._as_bound(callee), arguments, keywords)
        if kind is FunctionType or "__wrapped__" in attributes(callee):
            return self._call_function(callee, arguments, keywords)
        if issubclass(kind, type):
            return self._construct(callee, arguments, keywords)
        if issubclass(kind, nn.Module):
            return self._forward(callee, arguments, keywords)
        return self.call_method(live_value(callee), "__call__", arguments, keywords)

    def call_method(
        self, this: Value, name: str, arguments: list[Value], keywords: dict[str, Value]
    ) -> Value | None:
        methods = [item for item in self.attribute(this, name).objects if type(item) is Bound]
        results = [self.call(method, arguments, keywords) for method in methods]
        return either(filter(None, results)) if any(results) else None

    def _as_bound(self, partial: Any) -> Bound:
        read = self.memory.read
        arguments = tuple(read(partial.args, at) for at in range(len(partial.args)))
        keywords = {name: read(partial.keywords, name) for name in partial.keywords}
        return Bound(partial.func, arguments, keywords)

    def _call_function(
        self, function: Any, arguments: list[Value], keywords: dict[str, Value]
    ) -> Value | None:
        module = getattr(function, "__globals__", {}).get("__name__", "")
        if not self.is_followed(module, function):
            # A decorator of a library's, such as no_grad, passes the call on.
            inner = attributes(function).get("__wrapped__")
            return None if inner is None else self.call(inner, arguments, keywords)
        around = self.around(function)
        signature = inspect.signature(function, follow_wrapped=False).parameters.values()
        defaults = {
            parameter.name: self.memory.with_contents(constant(parameter.default))
            for parameter in signature
            if parameter.default is not parameter.empty
        }
        nodes = source.functions_of(function.__code__)
        results = [self._enter(Function(n, around, defaults), arguments, keywords) for n in nodes]
        return either(results) if results else None

    def is_followed(self, module: str, function: Any) -> bool:
        return is_local(module) or function in self.followed_hooks

    def around(self, function: FunctionType) -> Namespace:
        """The variables that a live function sees beside its own."""
        code = function.__code__
        module = self.module_names(function.__globals__, code.co_filename)
        if not code.co_freevars:
            return replace(module, file=code.co_filename)
        for running, names in self.running.items():
            if any(inner is code for inner in running.co_consts) and names.module:
                return names
        if function not in self.closures:
            self.closures[function] = Namespace(variables(function), code.co_filename, module)
        return self.closures[function]

    def _enter(
        self, function: Function, arguments: list[Value], keywords: dict[str, Value]
    ) -> Value:
        if len(self.calls) > _DEEPEST or self.entered.count(function.node) > 1:
            return derived([*arguments, *keywords.values()])
        around = function.around
        outer = around if around.module else None
        names = Namespace({}, around.file, around.module or around, outer, either(arguments[:1]))
        for name, value in _parameters(function, arguments, keywords).items():
            self.memory.write(names, name, value, self.line, surely=True)
        body = source.statements_of(function.node)
        self.entered.append(function.node)
        result = self.run_function(body, names)
        self.entered.pop()
        self.memory.release(names)
        return repeated(result) if source.yields(function.node) else result

    def _construct(
        self, kind: type, arguments: list[Value], keywords: dict[str, Value]
    ) -> Value | None:
        if not self.memory.is_users(kind):
            return None
        this = Value(objects=(Instance(kind),))
        if self.call_method(this, "__init__", arguments, keywords) is None:  # as of a dataclass
            return this.with_labels(derived([*arguments, *keywords.values()]).labels)
        return this

    def _forward(
        self, module: nn.Module, arguments: list[Value], keywords: dict[str, Value]
    ) -> Value:
        this = self.memory.with_contents(live_value(module))
        self.reach(this.labels & self.copies, "training")
        result = self.call_method(this, "forward", arguments, keywords)
        inputs = derived([*arguments, *keywords.values()])
        if result is None:  # a library's, which may have layers of the user's inside it
            # What a layer of torch's reads, it reads at every call. The rest is not its own.
            is_stock = type(module).forward.__module__.startswith("torch.")
            names = [] if is_stock else self.memory.marked_in(module)
            parts = [self.memory.read(module, name) for name in names]
            parts += [self._forward(child, [inputs], {}) for child in self._to_enter(module)]
            result = derived([inputs, *parts])
        for name in ("_forward_pre_hooks", "_forward_hooks"):
            for hook in attributes(module)[name].values():
                result = either([result, self.call(hook, [this, inputs, result], {}) or result])
        learns = not self.stepped.isdisjoint(map(id, module.parameters()))
        return replace(result, learned=learns or inputs.learned, trained=False)

    def _to_enter(self, module: nn.Module) -> list[nn.Module]:
        """One child of each of the user's classes will do, and any that holds a label."""
        chosen: dict[Any, nn.Module] = {}
        for child in module.children():
            if any(self.memory.marked_in(part) for part in child.modules()):
                chosen[id(child)] = child
            elif any(self.memory.is_users(type(part)) for part in child.modules()):
                chosen.setdefault(type(child), child)
        return list(chosen.values())

    def elements(self, iterable: Value) -> Value:
        """Any one of the values that a loop over it gets."""
        parts = [self._element_of(item, iterable) for item in iterable.objects]
        spelled = bool(parts) and all(type(item) is Repeated for item in iterable.objects)
        element = either(parts)
        if not spelled:
            element = replace(element, trained=element.trained or (iterable.trained and not parts))
        element = element.with_labels(iterable.labels)
        return replace(element, known=False, learned=element.learned or iterable.learned)

    def _element_of(self, item: Any, iterable: Value) -> Value:
        this = replace(iterable, objects=(item,))
        if type(item) is Repeated:
            return item.element
        if type(item) is GeneratorType:
            return self.continue_generator(item)
        if issubclass(type(item), DataLoader):
            return self.batch_of(item)
        if issubclass(type(item), dict):
            keys = [constant(key) for key in list(dict.keys(item))[:MOST_OBJECTS]]
            return either(keys).with_labels(self.memory.inside(this, depth=1))
        iterator = self.call_method(this, "__iter__", [], {})
        if iterator is not None and not any(other is item for other in iterator.objects):
            return self.elements(iterator)
        for name, arguments in (("__next__", []), ("__getitem__", [NOTHING])):
            if (element := self.call_method(this, name, arguments, {})) is not None:
                return element
        if issubclass(type(item), list | tuple):
            return self.values_in(this)  # each of its objects keeps its own labels
        return self.values_in(this).with_labels(self.memory.inside(this))

    def batch_of(self, loader: DataLoader[Any]) -> Value:
        parts = [self.memory.read(loader, name) for name in ("dataset", "sampler", "batch_sampler")]
        labels = derived(parts).labels
        for part in loader_parts(loader):
            this = live_value(part)
            if type(part) is FunctionType or issubclass(type(part), functools.partial):
                labels |= (self.call(part, [NOTHING], {}) or NOTHING).labels
            elif self.memory.is_users(type(part)):
                labels |= self._element_of(part, this).labels
                labels |= (self.call_method(this, "__len__", [], {}) or NOTHING).labels
            elif part is not None:
                labels |= self.memory.inside(this)
        if (generator := shuffling_generator(loader)) is not None:
            labels |= self.memory.read(generator, CONTENTS).labels
        return Value(labels)

    def continue_generator(self, generator: Any) -> Value:
        frame = generator.gi_frame
        if frame is None or not is_local(frame.f_globals.get("__name__", "")):
            return NOTHING
        if frame in self.entered:
            return NOTHING
        self.entered.append(frame)
        value = self.continue_frame(frame)
        self.entered.pop()
        return value

    def continue_frame(self, frame: Any) -> Value:
        """From the line at which it stands."""
        if frame.f_code.co_name in _COMPREHENSIONS:
            return NOTHING  # a comprehension, which the frame around it has as a part of its line
        return self.run_function(source.body_of(frame.f_code), self.names_of(frame), frame.f_lineno)

    def names_of(self, frame: Any) -> Namespace:
        code = frame.f_code
        module = self.module_names(frame.f_globals, code.co_filename)
        if code.co_name == "<module>":
            return module
        if code not in self.running:
            live = dict(variables(frame))
            first = [
                live[name] for name in code.co_varnames[: min(1, code.co_argcount)] if name in live
            ]
            outer = next(
                (names for running, names in self.running.items() if code in running.co_consts),
                None,
            )
            names = Namespace(live, code.co_filename, module, outer, either(map(live_value, first)))
            names.declared = dict.fromkeys(code.co_freevars, outer) if outer else {}
            self.running[code] = names
        return self.running[code]

    def hooks_of(self, item: Any) -> list[tuple[str, Any]]:
        """The methods of an object that a framework may call, with their names."""
        hooks: dict[str, Any] = {}
        for kind in reversed(type(item).__mro__):
            if self.memory.is_users(kind) or (kind is type(item) and declares_state(item)):
                hooks |= {n: f for n, f in vars(kind).items() if type(f) is FunctionType}
        self.followed_hooks.update(hooks.values())
        return list(hooks.items())


def _parameters(
    function: Function, arguments: list[Value], keywords: dict[str, Value]
) -> dict[str, Value]:
    """A call with * or ** puts what it unpacks under the keyword "*"."""
    declared = function.node.args
    positional = [parameter.arg for parameter in (*declared.posonlyargs, *declared.args)]
    values = dict(zip(positional, arguments, strict=False))
    for name in (*positional, *(parameter.arg for parameter in declared.kwonlyargs)):
        if name not in values:
            possible = [keywords.get("*"), function.defaults.get(name)]
            values[name] = keywords.get(name) or either(filter(None, possible))
    if declared.vararg:
        values[declared.vararg.arg] = repeated(
            either([*arguments[len(positional) :], keywords.get("*", NOTHING)])
        )
    if declared.kwarg:
        values[declared.kwarg.arg] = derived(
            v for name, v in keywords.items() if name not in values
        )
    return values
