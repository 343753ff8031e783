"""Was a lost value not saved, saved wrong or not loaded? Look for it in the checkpoint."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.errors import InputError
from trainmem.observe.discovery.live import Live, global_adapters
from trainmem.script.actions.describe import resumed_value
from trainmem.script.actions.snapshots import Snapshot
from trainmem.script.protocol import Lost
from trainmem.script.tracking.loads import LoadTracker
from trainmem.state.carriers import Key
from trainmem.state.compare import ABSENT, dtype_name, identical, relative_distance, summary
from trainmem.state.values import SEQUENCES, inner_tensors, leaves, local, tensors

_SUSPECTS, _SAMPLES = 40, 3  # looked for at once, and values of each
_LONGEST = 4096  # items of a list in the file that are looked at one by one


@dataclass
class _Probe:
    """One lost value, and what the checkpoint has of it."""

    key: Key
    right: Any  # the reference's
    resumed: Any
    parameter: Any  # the DTensor whose shard it is, if any
    has_right: bool = False
    has_part: bool = False  # something that may or may not stand for it
    cast: str = ""  # the dtype in which the file has it
    stand_ins: list[str] = field(default_factory=list)  # the entries that equal the resumed value


def explain(
    loads: LoadTracker,
    late: bool,
    found: dict[str, list[Key]],
    live: Live,
    snapshot: Snapshot,
    ours: Mapping[Key, Any],
) -> dict[str, Lost]:
    """Leaves out a suspect whose match is ambiguous.

    `late` says that the values agreed at the merge line, and may have moved on since the save.
    """
    probes = {
        name: _probes(keys, live, snapshot, ours) for name, keys in list(found.items())[:_SUSPECTS]
    }
    if not any(probes.values()):
        return {}
    whole = _search(
        loads, _claimed(snapshot), [probe for some in probes.values() for probe in some]
    )
    explained = {}
    for name, some in probes.items():
        owner = found[name][0].owner
        target = (
            global_adapters()[owner].generator
            if owner in global_adapters()
            else live.objects.get(owner)
        )
        verdicts = [v for probe in some if (v := _verdict(probe, snapshot, whole))]
        loaded_at = _loaded_at(loads, target)
        if late:
            verdicts = [("not loaded", "", "")] if loaded_at else []
        if verdicts and len({stage for stage, *_ in verdicts}) == 1:
            stage, cause, saved = verdicts[0]
            explained[name] = Lost(stage, cause or _how(target, loaded_at), saved, loaded_at)
    return explained


def _probes(
    keys: list[Key], live: Live, snapshot: Snapshot, ours: Mapping[Key, Any]
) -> list[_Probe]:
    probes = []
    for key in keys:
        if (right := snapshot.values.get(key, ABSENT)) is ABSENT:
            continue
        resumed = resumed_value(key, live, right, ours)
        parameter = live.parameters.get(key.name, live.parameters.get(f"{key.owner}.{key.name}"))
        inside = tensors(right)
        if any(map(_is_packed, [*inside, *tensors(resumed)])):
            continue
        if key.carrier == "rng" or not inside:
            probes.append(_Probe(key, right, resumed, None))
            continue
        others = (
            tensors(resumed) if len(tensors(resumed)) == len(inside) else [ABSENT] * len(inside)
        )
        probes += [
            _Probe(key, a, b, parameter if parameter is not None else b)
            for a, b in zip(inside, others, strict=True)
            if not identical(a, b)
        ]
    probes.sort(key=lambda probe: (not _is_distinctive(probe.right), -_size(probe.right)))
    telling = [probe for probe in probes if _is_distinctive(probe.right)]
    return (telling or probes)[:_SAMPLES]


def _is_packed(value: Any) -> bool:
    """A quantised tensor, for instance, which a file may hold in any other form."""
    return isinstance(value, Tensor) and bool(inner_tensors(local(value)))


def _size(value: Any) -> int:
    return value.numel() if isinstance(value, Tensor) else 1


def _is_distinctive(value: Any) -> bool:
    """Would an equal value in the file be more than chance? Counters and zeros are everywhere."""
    if isinstance(value, Tensor | np.ndarray):
        flat: Any = (local(value).to_dense() if isinstance(value, Tensor) else value).reshape(-1)
        return (
            _is_distinctive(flat.tolist()[0]) if len(flat) == 1 else bool((flat != flat[:1]).any())
        )
    if isinstance(value, (Mapping, *SEQUENCES)):
        found = list(leaves(value))
        return len(found) > 3 or any(map(_is_distinctive, found))
    return isinstance(value, int | float) and len(repr(value).strip("-0.")) > 7


def _search(loads: LoadTracker, claimed: set[tuple[str, Any]], probes: list[_Probe]) -> bool:
    """Go through the checkpoint once, one tensor at a time. True if all of it could be read."""
    from trainmem.checkpoints.reader import read_checkpoint

    whole, plan = True, loads.plan
    for name in plan.checkpoint:
        loaded = next((v for file, v in loads.unpickled.items() if name.endswith(f"/{file}")), None)
        try:
            checkpoint = read_checkpoint(name)
            unread = bool(checkpoint.unread)
            whole &= not unread or loaded is not None
            content = loaded if unread else checkpoint.content
            for path, entry in _entries(content, ""):
                whole &= _is_data(entry) and not _is_packed(entry)
                for probe in () if _is_packed(entry) else probes:
                    _match(probe, path, entry, claimed)
        except InputError:
            whole = False
    return whole


def _entries(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, Mapping):
        for name in value:
            yield from _entries(value[name], f"{path}.{getattr(name, 'path', name)}", depth)
    elif isinstance(value, SEQUENCES):
        for index, item in enumerate(value):
            if index < _LONGEST or not isinstance(item, int | float):
                yield from _entries(item, f"{path}.{index}", depth)
    elif not _is_data(value) and depth < 4:  # an object that the script pickled whole
        yield from _entries(dict(vars(value)), path, depth + 1)


def _is_data(value: Any) -> bool:
    return isinstance(value, (Tensor, Mapping, type)) or not hasattr(value, "__dict__")


def _match(probe: _Probe, path: str, entry: Any, claimed: set[tuple[str, Any]]) -> None:
    related = _are_related(probe.key, path)
    entry = _comparable(entry, probe)
    if _equal(entry, probe.right):
        if related or _is_distinctive(probe.right):
            probe.has_right = True
        elif "param_groups" not in path:  # it may be ours under another name, or another's
            number = _as_number(entry)
            taken = (
                isinstance(number, int | float) and ("".join(_words(path)[-1:]), number) in claimed
            )
            probe.has_part |= not taken
    elif _is_cast(entry, probe.right) and (related or _is_distinctive(entry)):
        probe.cast = dtype_name(entry)
    elif isinstance(entry, Tensor | np.ndarray) and not isinstance(probe.right, Tensor):
        probe.has_part |= any(identical(entry, leaf) for leaf in leaves(probe.right))
    elif related and isinstance(entry, int | float) and isinstance(probe.right, int | float):
        probe.has_part = True  # a counter may be saved before it is raised
    resumed = probe.resumed
    if (
        isinstance(entry, Tensor)
        and isinstance(resumed, Tensor)
        and entry.shape == local(resumed).shape
    ):
        entry = entry.to(resumed.dtype)  # as a load does
    if _equal(entry, resumed) and (related or _is_distinctive(entry)):
        probe.stand_ins.append(summary(entry) if isinstance(entry, int | float) else "")


def _equal(entry: Any, value: Any) -> bool:
    lazy = isinstance(entry, Mapping) and not isinstance(value, Mapping)
    return value is not ABSENT and not lazy and identical(entry, value)


def _comparable(entry: Any, probe: _Probe) -> Any:
    """A number that was saved as a tensor, an array as a tensor, or this rank's part of one."""
    if (
        isinstance(entry, np.ndarray)
        and isinstance(probe.right, Tensor)
        and entry.dtype.kind in "biuf"
    ):
        entry = torch.as_tensor(entry.tolist() if not entry.dtype.isnative else entry.copy())
    if not isinstance(entry, Tensor):
        return entry
    if isinstance(probe.right, int | float):
        return _as_number(entry)
    whole = probe.parameter
    if hasattr(whole, "placements") and local(whole) is not whole and entry.shape == whole.shape:
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        sizes, starts = compute_local_shape_and_global_offset(
            whole.shape,
            whole.device_mesh,
            whole.placements,
        )
        if local(entry) is entry:
            return entry[tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))]
    return local(entry)


def _is_cast(value: Any, original: Any) -> bool:
    """Is `value` what `original` becomes in a narrower dtype, also if widened again?"""
    if not (isinstance(value, Tensor) and isinstance(original, Tensor)):
        return False
    floats = value.is_floating_point() and original.is_floating_point()
    return (
        floats
        and value.dtype != original.dtype
        and value.shape == original.shape
        and identical(original.to(value.dtype), value)
    )


def _rounded_to(resumed: Any, right: Any) -> str:
    """The dtype that the right value went through to become the resumed one, if any."""
    if isinstance(resumed, Tensor) and isinstance(right, Tensor) and right.is_floating_point():
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            if identical(right.to(dtype).to(resumed.dtype), resumed):
                return str(dtype).removeprefix("torch.")
    return ""


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


def _are_related(key: Key, path: str) -> bool:
    """For values that could match by chance, the last words of the two names must agree too."""
    in_groups = key.name.startswith("param_groups") == ("param_groups" in path)
    return in_groups and _words(key.path)[-1:] == _words(path)[-1:]


def _claimed(snapshot: Snapshot) -> set[tuple[str, Any]]:
    """The last word and the value of each number in the reference's state."""
    numbers = ((key, _as_number(value)) for key, value in snapshot.values.items())
    return {("".join(_words(k.path)[-1:]), n) for k, n in numbers if isinstance(n, int | float)}


def _as_number(value: Any) -> Any:
    return local(value).item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _verdict(probe: _Probe, snapshot: Snapshot, whole: bool) -> tuple[str, str, str] | None:
    """The stage, the cause if the values show it, and what the file holds."""
    if probe.has_right:
        dtype = _rounded_to(probe.resumed, probe.right)
        return "not loaded", "cast by the load" if dtype else "", dtype
    if probe.stand_ins and len(probe.stand_ins) > _rightful_owners(probe, snapshot):
        cause = "cast by the save" if probe.cast else "another value"
        return "saved wrong", cause, probe.cast or probe.stand_ins[0]
    if probe.cast and not probe.stand_ins:
        return "saved wrong", "cast by the save", probe.cast
    # One that is nearly right came from the file in some form, such as 8-bit blocks.
    near = isinstance(probe.right, Tensor) and _size(probe.right) > 1 and not probe.stand_ins
    near = near and (relative_distance(probe.right, probe.resumed) or 1) < 0.05
    return ("not saved", "absent", "") if whole and not (probe.has_part or near) else None


def _rightful_owners(probe: _Probe, snapshot: Snapshot) -> int:
    """How many entries equal to the resumed value are there for the sake of something else."""
    resumed = probe.resumed
    if not (isinstance(resumed, Tensor) and _is_distinctive(resumed)):
        return 0
    carriers = ("weights",) if probe.key.carrier != "weights" or probe.cast else ()
    others = (value for key, value in snapshot.values.items() if key.carrier in carriers)
    same_shape = (t for t in tensors(list(others)) if t.shape == local(resumed).shape)
    return sum(identical(tensor.to(resumed.dtype), resumed) for tensor in same_shape)


def _loaded_at(loads: LoadTracker, target: Any) -> str | None:
    inside = list(target.modules()) if isinstance(target, torch.nn.Module) else [target]
    return next((loads.loaded[id(each)][1] for each in inside if id(each) in loads.loaded), None)


def _how(target: Any, loaded_at: str | None) -> str:
    """Why a value that the checkpoint has is not live."""
    if loaded_at:
        return "changed after the load"
    return "never loaded" if hasattr(type(target), "load_state_dict") else "not set"
