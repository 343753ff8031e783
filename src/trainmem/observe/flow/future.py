"""Label some live values, and follow them from the running line to the end of the script."""

from dataclasses import dataclass, field, replace
from types import FrameType, FunctionType, GeneratorType
from typing import Any

from trainmem.observe import frameworks
from trainmem.observe.discovery.access_paths import MISSING, AccessPath, follow, step_key
from trainmem.observe.discovery.frames import is_local, module_of, stack
from trainmem.observe.discovery.live import Live
from trainmem.observe.flow.machine import Call
from trainmem.observe.flow.memory import CONTENTS, NEWEST, Location, is_mutable, live_value
from trainmem.observe.flow.statements import Interpreter
from trainmem.observe.flow.values import NOTHING, Bound, Namespace, Value, derived
from trainmem.state.optimizers import held_parameters


@dataclass(frozen=True)
class Mark:
    """One value to follow: a variable by its access paths, or else an object's insides."""

    label: str
    access_paths: list[AccessPath] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)
    offset: int | None = None  # see `Value`
    is_position: bool = False  # see `arithmetic`
    is_copy: bool = False  # of the weights


class Future:
    """`moving` are the variables that training changes, and `loader` feeds it, if one does."""

    def __init__(
        self,
        live: Live,
        moving: list[AccessPath],
        loader: Any = None,
        outermost: FrameType | None = None,
    ) -> None:
        self._live = live
        self._loader = loader
        self.flow = Interpreter()
        optimizers = live.of_kind("optimizer").values()
        self.flow.stepped = {id(p) for optimizer in optimizers for p in held_parameters(optimizer)}
        self._frames = stack()
        if outermost in self._frames:
            del self._frames[self._frames.index(outermost) + 1 :]
        for frame in reversed(self._frames):
            if self._is_users(frame):
                self.flow.names_of(frame)
        self.flow.moving = {location for path in moving if (location := self.location(path))}

    def _is_users(self, frame: FrameType) -> bool:
        return is_local(module_of(frame))

    def _runs_a_loop(self, module: str) -> bool:
        """Any installed package that is running is taken for a framework."""
        is_running = self._live.scope.is_users(module) and not is_local(module)
        return is_running or frameworks.runs_a_loop(module)

    def _last_step(self, access_path: AccessPath) -> list[tuple[Any, Any]]:
        """The holder and the key at which it ends. A closure's variable has two holders."""
        value = self._live.scope.root(access_path[0])
        places: list[tuple[Any, Any]] = []
        for step in access_path[1:]:
            if value is MISSING:
                return []
            key = step_key(value, step)
            places = [(holder, key) for holder in self._holders(value, step[0])]
            child = follow(value, (step,))
            for holder, _ in places:
                self.flow.memory.link(holder, key, child)
            value = child
        return places

    def _holders(self, value: Any, kind: str) -> list[Any]:
        if type(value) is GeneratorType:
            value = value.gi_frame
        if type(value) is FrameType:
            return [self.flow.names_of(value)]
        if type(value) is FunctionType and kind == "name":
            return [value, self.flow.around(value)]
        return [value]

    def location(self, access_path: AccessPath) -> Location | None:
        places = self._last_step(access_path)
        return self.flow.memory.location(*places[-1]) if places else None

    def lines_that_change(self, access_paths: list[AccessPath]) -> set[int]:
        """Once the script has been followed: those that store to this variable, or into it."""
        locations = [self.location(path) for path in access_paths]
        locations += [(id(self._live.scope.get(path)), CONTENTS) for path in access_paths]
        return {line for at in locations if at for line in self.flow.memory.stored.get(at, ())}

    def mark(self, mark: Mark) -> None:
        memory = self.flow.memory
        values = [self._live.scope.get(path) for path in mark.access_paths]
        for path in mark.access_paths:
            for holder, key in self._last_step(path):
                memory.mark(holder, key, mark.label, mark.offset)
        for item in (*mark.objects, *(v for v in values if v is not MISSING and is_mutable(v))):
            memory.mark(item, CONTENTS, mark.label)
            memory.mark(item, NEWEST, mark.label)
        if mark.is_position:
            self.flow.positions |= {mark.label}
        if mark.is_copy:
            self.flow.copies |= {mark.label}

    def follow(self) -> Interpreter:
        """Returns the interpreter, with what it has found. May raise NoSource or TooLong."""
        flow = self.flow
        flow.calls.append(Call(Namespace({}, "")))
        for generator in self._live.scope.suspended.values():
            flow.changes_training(flow.continue_generator(generator).labels)
        in_framework = False
        for frame in self._frames:
            if self._is_users(frame):
                flow.returned = derived([flow.continue_frame(frame)])
            elif self._runs_a_loop(module_of(frame)) and not in_framework:
                in_framework = True
                flow.changes_training((flow.returned or NOTHING).labels)
                flow.repeat(self._framework_round)
                flow.returned = NOTHING
        for scheduler in self._live.of_kind("scheduler").values():  # whoever steps it
            flow.method_of_object("step", live_value(scheduler), NOTHING)
        for optimizer in self._live.of_kind("optimizer").values():
            flow.call_method(live_value(optimizer), "step", [], {})
        return flow

    def _framework_round(self) -> bool:
        """A framework's loop is not read. It is taken to call the user's hooks in any order."""
        flow = self.flow
        if self._loader is not None:
            flow.changes_training(flow.batch_of(self._loader).labels)
        for item in self._live.walk.objects:
            bases = [kind for kind in type(item).__mro__ if self._runs_a_loop(kind.__module__)]
            for name, function in flow.hooks_of(item) if bases else ():
                if any(name in vars(kind) for kind in bases) and frameworks.is_called_in_training(
                    name
                ):
                    self._call_hook(Bound(function, (live_value(item),)), name)
        for module in self._live.of_kind("module").values():
            if module.training and not flow.memory.is_users(type(module)):
                flow.changes_training((flow.call(module, [], {}) or NOTHING).labels)
        return True

    def _call_hook(self, hook: Bound, name: str) -> None:
        flow = self.flow
        code = hook.function.__code__
        keywords = {
            parameter: Value(trained=parameter not in frameworks.PLAIN_ARGUMENTS, learned=True)
            for parameter in code.co_varnames[1 : code.co_argcount]
        }

        def call() -> bool:
            start = len(flow.memory.reads)
            result = flow.call(hook, [], keywords | {"*": replace(NOTHING, trained=True)})
            if name in frameworks.RETURN_THE_LOSS and result:
                flow.changes_training(result.labels)
            if name in frameworks.RETURN_THE_STATE:
                flow.saved |= flow.memory.labels_read(start)
            return True

        flow.one_of([call, lambda: True])
