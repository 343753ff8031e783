"""Follow labels through expressions and assignments."""

import ast
import inspect
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from trainmem.observe.discovery.access_paths import attributes
from trainmem.observe.flow import arithmetic
from trainmem.observe.flow.machine import Machine
from trainmem.observe.flow.memory import CONTENTS, NEWEST, is_mutable
from trainmem.observe.flow.source import last_name
from trainmem.observe.flow.values import (
    MOST_OBJECTS,
    NOTHING,
    UNKNOWN,
    Bound,
    Display,
    Instance,
    Namespace,
    Super,
    Value,
    constant,
    derived,
    display,
    either,
    repeated,
)

Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
_CONVERSIONS = ("item", "tolist", "numpy", "float", "int", "array", "asarray")  # of a tensor


class Expressions(Machine):
    def evaluate(self, node: ast.expr) -> Value:
        self.visit(node)
        if handler := getattr(self, f"_on_{type(node).__name__}", None):
            value = handler(node)
        else:
            parts = (part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
            value = derived(map(self.evaluate, parts))
        return self._labelled(node, value) if self.sources else value

    def _labelled(self, node: ast.expr, value: Value) -> Value:
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
            label, by_calls = self.sources.get((self.names.file, line), ("", False))
            is_conversion = isinstance(node, ast.Call) and last_name(node.func) in _CONVERSIONS
            if label and (is_conversion or not by_calls):
                self.met.add(label)
                value = value.with_labels(frozenset({label}))
        return value

    def _on_Constant(self, node: ast.Constant) -> Value:
        return constant(node.value)

    def _on_Name(self, node: ast.Name) -> Value:
        names: Namespace | None = self.names.declared.get(node.id, self.names)
        while names is not None:
            if self.memory.has(names, node.id):
                return self.memory.read(names, node.id)
            names = names.outer or names.module
        return NOTHING

    def _on_Attribute(self, node: ast.Attribute) -> Value:
        return self.attribute(self.evaluate(node.value), node.attr)

    def attribute(self, base: Value, name: str) -> Value:
        parts = [self._attribute_of(item, base, name) for item in base.objects]
        value = either(parts).with_labels(base.labels)
        # What an object of the user's holds beside its layers is no more than a variable.
        inherits = base.trained and not any(self._is_users_object(item) for item in base.objects)
        if inherits or (base.learned and not value.objects):
            return replace(value, trained=inherits, learned=True, known=False)
        return value

    def _is_users_object(self, item: Any) -> bool:
        return type(item) is Instance or self.memory.is_users(type(item))

    def _attribute_of(self, item: Any, base: Value, name: str) -> Value:
        this = replace(base, objects=(item,))
        if type(item) is Super:
            this = item.instance
            kinds = [kind for held in this.objects[:1] for kind in _class_of(held).__mro__]
            kinds = kinds[kinds.index(item.after) + 1 :] if item.after in kinds else []
        elif self.memory.has(item, name) and not _wraps_a_method(item, name):
            value = self.memory.read(item, name)
            return self._bound(value, this, on_class=True) if type(item) is type else value
        else:
            kinds = list(_class_of(item).__mro__)
        owner = next((kind for kind in kinds if name in vars(kind)), None)
        if owner is None or not self.memory.is_users(owner):
            return (
                derived([this]).with_labels(self.memory.inside(this))
                if name == "__dict__"
                else NOTHING
            )
        return self._bound(self.memory.read(owner, name), this, on_class=False)

    def _bound(self, member: Value, this: Value, *, on_class: bool) -> Value:
        """What Python makes of a class's member when it is reached through `this`."""
        item = member.objects[0] if len(member.objects) == 1 else None
        if isinstance(item, staticmethod):
            return constant(item.__func__)
        if isinstance(item, classmethod):
            return constant(Bound(item.__func__, (this,)))
        if on_class:
            return member
        if type(item) is FunctionType:
            return constant(Bound(item, (this,)))
        if inspect.isdatadescriptor(item) or type(item).__name__ == "cached_property":
            getter = getattr(item, "fget", None) or getattr(item, "func", None)
            return self.call(getter, [this], {}) or NOTHING
        return member

    def _on_Subscript(self, node: ast.Subscript) -> Value:
        base = self.evaluate(node.value)
        key = self.evaluate(node.slice)
        return self.item(base, key)

    def item(self, base: Value, key: Value) -> Value:
        name = key.constant if type(key.constant) in (str, int) else UNKNOWN
        if [type(item) for item in base.objects] == [Display] and name in base.objects[0].items:
            return self.memory.with_contents(base.objects[0].items[name])
        if name == -1 and base.objects and all(self.memory.has(i, NEWEST) for i in base.objects):
            return either(self.memory.read(item, NEWEST) for item in base.objects)
        parts = []
        for item in base.objects:
            if name is not UNKNOWN and self.memory.has(item, name):
                parts.append(self.memory.read(item, name))
            elif self._is_users_object(item):
                getter = self._attribute_of(item, base, "__getitem__")
                parts += [self.call(method, [key], {}) or NOTHING for method in getter.objects]
            else:
                parts.append(self.values_in(replace(base, objects=(item,))))
        value = either(parts).with_labels(base.labels | key.labels)
        if base.trained or base.learned or key.learned:
            return replace(value, trained=value.trained or base.trained, learned=True, known=False)
        return value

    def values_in(self, container: Value) -> Value:
        """Any one of a dict's values, or of a list's items."""
        parts: list[Value] = []
        for item in container.objects:
            if type(item) is Display:
                parts += item.items.values()
            elif issubclass(type(item), dict | list | tuple):
                keys = dict.keys(item) if isinstance(item, dict) else range(len(item))
                parts += [
                    self.memory.read(item, key)
                    for key, _ in zip(keys, range(MOST_OBJECTS), strict=False)
                ]
            elif issubclass(type(item), nn.ModuleList | nn.ModuleDict | nn.Sequential):
                parts += [self.memory.read(item, name) for name in item._modules]
        value = replace(either(parts), known=False, offset=None)
        value = replace(value, trained=value.trained or container.trained)
        return value.with_labels(self.memory.inside(container, depth=1))

    def _on_Call(self, node: ast.Call) -> Value:
        return self.evaluate_call(node)

    def _on_Lambda(self, node: ast.Lambda) -> Value:
        return constant(self.define(node))

    def _on_NamedExpr(self, node: ast.NamedExpr) -> Value:
        self.assign(node.target, value := self.evaluate(node.value))
        return value

    def _on_Yield(self, node: ast.Yield) -> Value:
        value = self.evaluate(node.value) if node.value else NOTHING
        self.calls[-1].results.append(value.with_labels(self.deciders))
        return NOTHING

    def _on_YieldFrom(self, node: ast.YieldFrom) -> Value:
        self.calls[-1].results.append(
            self.elements(self.evaluate(node.value)).with_labels(self.deciders)
        )
        return NOTHING

    def _on_BinOp(self, node: ast.BinOp) -> Value:
        return arithmetic.binary(node.op, self.evaluate(node.left), self.evaluate(node.right))

    def _on_JoinedStr(self, node: ast.JoinedStr) -> Value:
        parts = [
            part.value if isinstance(part, ast.FormattedValue) else part for part in node.values
        ]
        values = [self.evaluate(part) for part in parts]
        return arithmetic.concatenated(values) or derived(values)

    def _on_UnaryOp(self, node: ast.UnaryOp) -> Value:
        truth = arithmetic.truth(operand := self.evaluate(node.operand))
        if isinstance(node.op, ast.Not) and truth is not None:
            return constant(not truth)
        if isinstance(node.op, ast.USub) and type(operand.constant) is int:
            return constant(-operand.constant)
        return derived([operand])

    def _on_Compare(self, node: ast.Compare) -> Value:
        left, *others = map(self.evaluate, (node.left, *node.comparators))
        if len(others) > 1:
            return derived([left, *others])
        if isinstance(node.ops[0], ast.In | ast.NotIn):
            self.looked_up |= others[0].labels
        elif isinstance(node.ops[0], ast.Is | ast.IsNot):
            self.looked_up |= left.labels
        elif left.offset and others[0].labels and any(map(_is_length, ast.walk(node))):
            return NOTHING  # a count from the resume on, against a loader that is as much shorter
        return arithmetic.comparison(node.ops[0], left, others[0], self.positions)

    def _on_BoolOp(self, node: ast.BoolOp) -> Value:
        settles = isinstance(node.op, ast.Or)
        open_parts: list[Value] = []
        for part in node.values:
            with self.decided_by(derived(open_parts).labels):
                value = self.evaluate(part)
            truth = arithmetic.truth(value)
            if truth == settles:
                return value if not (settles and open_parts) else either([*open_parts, value])
            if truth is None:
                open_parts.append(value)
        return either(open_parts or [value])

    def _on_IfExp(self, node: ast.IfExp) -> Value:
        truth = arithmetic.truth(test := self.evaluate(node.test))
        taken = {True: [node.body], False: [node.orelse], None: [node.body, node.orelse]}[truth]
        with self.decided_by(test.labels):
            return either([self.evaluate(part) for part in taken]).with_labels(test.labels)

    def _on_Tuple(self, node: ast.Tuple | ast.List) -> Value:
        values = [self.evaluate(part) for part in node.elts]
        if any(isinstance(part, ast.Starred) for part in node.elts):
            return repeated(either(values))
        return display(values)

    _on_List = _on_Tuple

    def _on_Starred(self, node: ast.Starred) -> Value:
        return self.elements(self.evaluate(node.value))

    def _on_Dict(self, node: ast.Dict) -> Value:
        items = {}
        for key, part in zip(node.keys, node.values, strict=True):
            value = self.evaluate(part)
            name = key.value if isinstance(key, ast.Constant) else object()
            items[name] = value.with_labels(self.memory.inside(value))
        return replace(derived(items.values()), objects=(Display(items, is_dict=True),))

    def _on_ListComp(self, node: Comprehension) -> Value:
        deciders: frozenset[str] = frozenset()
        # Its variables are its own.
        call = self.calls[-1]
        around = call.names
        call.names = Namespace(
            {}, around.file, around.module or around, around, around.first_argument
        )
        for loop in node.generators:
            self.assign(loop.target, element := self.elements(self.evaluate(loop.iter)))
            deciders |= derived([element, *map(self.evaluate, loop.ifs)]).labels
        parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        with self.decided_by(deciders - self.copies):
            values = [self.evaluate(part) for part in parts]
        self.memory.release(call.names)
        call.names = around
        return repeated(values[-1]).with_labels(deciders)

    _on_SetComp = _on_GeneratorExp = _on_DictComp = _on_ListComp

    def assign(self, target: ast.expr, value: Value, *, surely: bool = True) -> None:
        if isinstance(target, ast.Name):
            self.store(self.names.declared.get(target.id, self.names), target.id, value, surely)
        elif isinstance(target, ast.Tuple | ast.List):
            for at, part in enumerate(target.elts):
                self.assign(part, self._unpacked(value, at, len(target.elts)), surely=surely)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, repeated(value), surely=surely)
        elif isinstance(target, ast.Attribute):
            self.store_in(self.evaluate(target.value), target.attr, value, surely)
        elif isinstance(target, ast.Subscript):
            self._assign_item(target, value, surely)

    def _unpacked(self, value: Value, at: int, count: int) -> Value:
        spelled = [item for item in value.objects if type(item) is Display and not item.is_dict]
        if not spelled or len(spelled) < len(value.objects):
            return self.elements(value)
        parts = [item.items[at] for item in spelled if len(item.items) == count]
        inner = derived(part for item in spelled for part in item.items.values()).labels
        return either(parts).with_labels(value.labels - inner) if parts else self.elements(value)

    def _assign_item(self, target: ast.Subscript, value: Value, surely: bool) -> None:
        base = self.evaluate(target.value)
        key = self.evaluate(target.slice)
        live_dicts = bool(base.objects) and all(isinstance(item, dict) for item in base.objects)
        if type(key.constant) in (str, int) and live_dicts and not base.labels:
            self.store_in(base, key.constant, value, surely)
        else:
            self.add_to(target.value, base, value.with_labels(key.labels))

    def store_in(self, base: Value, key: Any, value: Value, surely: bool) -> None:
        is_variable = any(map(self._is_users_object, base.objects))
        if (base.trained and not is_variable) or self.attribute(base, str(key)).trained:
            self.changes_training(self.memory.inside(value) - base.labels)
        for item in filter(_has_attributes, base.objects):
            self.store(item, key, value, surely and len(base.objects) == 1)

    def store(self, holder: Any, key: Any, value: Value, surely: bool) -> None:
        self._see_store(self.memory.initial[self.memory.location(holder, key)], value)
        self.memory.write(holder, key, value.with_labels(self.deciders), self.line, surely=surely)

    def add_to(
        self, node: ast.expr, container: Value, value: Value, *, appends: bool = False
    ) -> None:
        """`value` goes into the container that `node` names, beside all that is in it."""
        if container.trained:
            self.changes_training(value.labels - container.labels)
        added = derived([value]).with_labels(self.memory.inside(value))
        live = [
            item for item in container.objects if is_mutable(item) and type(item) is not Display
        ]
        for item in live:
            self.store(item, CONTENTS, added, surely=False)
            newest = added.with_labels(self.deciders)
            self.memory.write(item, NEWEST, newest, self.line, surely=appends and len(live) == 1)
        self.changed_in_place |= container.labels
        if len(live) < max(1, len(container.objects)) and not container.trained:
            self.assign(node, either([container, repeated(value)]), surely=False)

    def _see_store(self, live: Value, value: Value) -> None:
        for label in live.labels:
            is_fill = label in self.deciders and not value.learned and label not in self.read_here
            (self.filled if is_fill else self.updated).add(label)


def _class_of(item: Any) -> type:
    return item.kind if type(item) is Instance else type(item)


def _wraps_a_method(item: Any, name: str) -> bool:
    """A scheduler does that to its optimizer's `step`."""
    stored = attributes(item).get(name) if type(item) is not type else None
    return (
        type(stored) is FunctionType and "__wrapped__" in vars(stored) and hasattr(type(item), name)
    )


def _has_attributes(item: Any) -> bool:
    return is_mutable(item) or isinstance(item, type | ModuleType)


def _is_length(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and last_name(node.func) == "len"
