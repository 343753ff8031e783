"""Was a lost value not saved, saved wrong or not loaded? Look for it in the checkpoint."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainmem.audit.inside.actions.describe import arrays_in
from trainmem.audit.inside.actions.differences import Differences
from trainmem.audit.inside.actions.probes import Probe, is_distinctive, is_packed, named_numbers
from trainmem.audit.inside.sync.after_load import AfterLoad
from trainmem.errors import InputError
from trainmem.launch.process.store import Snapshot
from trainmem.launch.suspect import Lost
from trainmem.observe.discovery.live import Live, global_adapters
from trainmem.observe.places import Location
from trainmem.state.carriers import Key
from trainmem.state.compare import ABSENT, identical
from trainmem.state.values import SEQUENCES, tensors

_MOST_SUSPECTS = 40  # looked for in one run; the search tries fewer at once in later runs
_SAMPLES = 3  # values of each
_LONGEST = 4096  # numbers of a list in the file that are looked at one by one
_DEEPEST = 4  # objects inside objects, where the script has pickled them whole


class StageFinder:
    """`past_merge` says that the values agreed at the merge line, and may have moved on since."""

    def __init__(self, after_load: AfterLoad, *, past_merge: bool) -> None:
        self._after_load = after_load
        self._files = after_load.plan.look_in
        self._past_merge = past_merge
        self._log = after_load.process.channel.log

    def find(self, suspects: dict[str, list[Key]], differences: Differences) -> dict[str, Lost]:
        """Leaves out a suspect whose match is ambiguous."""
        snapshot = differences.snapshot
        names = list(suspects)[:_MOST_SUSPECTS] if self._files else []
        probes = {name: _probes(suspects[name], differences) for name in names}
        if not any(probes.values()):
            return {}
        read_all = self._search([probe for name in names for probe in probes[name]], snapshot)
        stages = {}
        for name in names:
            target = _object_of(suspects[name][0].owner, differences.live)
            is_loaded = self._loaded_at(target) is not None
            answers = [probe.answer(snapshot, read_all, is_loaded) for probe in probes[name]]
            self._log(f"In the checkpoint, {name} gives {answers}.")
            if lost := self._agreed([answer for answer in answers if answer], target):
                stages[name] = lost
        return stages

    def _agreed(self, answers: list[Lost], target: Any) -> Lost | None:
        loaded_at = self._loaded_at(target)
        if self._past_merge:
            return Lost("changed after the load", loaded_at=loaded_at) if loaded_at else None
        if len({answer.stage for answer in answers}) != 1:
            return None
        lost = replace(answers[0], loaded_at=loaded_at)
        if lost.cause == "not set" and loaded_at:
            return replace(lost, cause="changed after the load")
        if lost.cause == "not set" and hasattr(type(target), "load_state_dict"):
            return replace(lost, cause="never loaded")
        return lost

    def _loaded_at(self, target: Any) -> Location | None:
        loaded = self._after_load.load.targets
        parts = list(target.modules()) if isinstance(target, torch.nn.Module) else [target]
        return next((loaded[id(part)][1] for part in parts if id(part) in loaded), None)

    def _search(self, probes: list[Probe], snapshot: Snapshot) -> bool:
        """Go through the checkpoint once, a tensor at a time. True if all of it could be read."""
        numbers = named_numbers(snapshot)
        read_all = True
        for file in self._files:
            try:
                for path, entry in _entries(self._content(file), ""):
                    read_all &= _is_data(entry) and not is_packed(entry)
                    for probe in () if is_packed(entry) else probes:
                        probe.see(path, entry, numbers)
            except InputError as error:
                self._log(f"{file} was not searched: {error}")
                read_all = False
        return read_all

    def _content(self, file: str) -> Any:
        from trainmem.state.checkpoints.reader import read_checkpoint

        checkpoint = read_checkpoint(file)
        if not checkpoint.unread:
            return checkpoint.content
        for name, content in self._after_load.unpickled.items():
            if file.endswith(f"/{name}"):
                return content
        raise InputError(f"It cannot be read without unpickling: {checkpoint.unread}")


def _object_of(owner: str, live: Live) -> Any:
    generators = global_adapters()
    return generators[owner].generator if owner in generators else live.objects.get(owner)


def _probes(keys: list[Key], differences: Differences) -> list[Probe]:
    """The few values of one suspect whose presence in a file would tell the most."""
    parameters = differences.live.parameters
    probes = []
    for key in keys:
        right, resumed = differences.pair(key)
        if right is ABSENT:
            continue
        rights = arrays_in(right)
        others = tensors(resumed)
        if any(map(is_packed, [*rights, *others])):
            continue
        if key.carrier == "rng" or not rights:
            probes.append(Probe(key, right, resumed))
            continue
        parameter = parameters.get(key.name, parameters.get(f"{key.owner}.{key.name}"))
        if len(others) != len(rights):
            others = [ABSENT] * len(rights)
        probes += [
            Probe(key, tensor, other, other if parameter is None else parameter)
            for tensor, other in zip(rights, others, strict=True)
            if not identical(tensor, other)
        ]
    probes.sort(key=lambda probe: -probe.size)
    return ([probe for probe in probes if is_distinctive(probe.right)] or probes)[:_SAMPLES]


def _entries(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, Mapping):
        for name in value:
            yield from _entries(value[name], f"{path}.{getattr(name, 'path', name)}", depth)
    elif isinstance(value, SEQUENCES):
        for index, item in enumerate(value):
            if index < _LONGEST or not isinstance(item, int | float):
                yield from _entries(item, f"{path}.{index}", depth)
    elif not _is_data(value) and depth < _DEEPEST:
        yield from _entries(dict(vars(value)), path, depth + 1)


def _is_data(value: Any) -> bool:
    return isinstance(value, (Tensor, Mapping, type)) or not hasattr(value, "__dict__")
