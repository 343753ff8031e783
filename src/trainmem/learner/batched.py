"""Many repeats at once: weights get a leading replica axis, and the model runs under `vmap`.

The update is the user's own optimizer class, stepped on the stacked tensors. That is right for
every optimizer that treats each element of a parameter alone.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainmem.learner.batchable import NotBatchable, check_batchable, common_steps
from trainmem.learner.batches import private_copy
from trainmem.learner.engine import Engine, Reading, ScoringPlan
from trainmem.learner.layout import RowsLast
from trainmem.learner.loop import LoopEngine, alike, check_horizon
from trainmem.learner.phase import Draw, Phase, Step, overridden
from trainmem.learner.probe import Chunk, unmasked
from trainmem.learner.scoring import Scorer, evaluating, scores
from trainmem.learner.stacking import filled, stack
from trainmem.state.carriers import Key
from trainmem.state.compare import identical
from trainmem.state.distances import widened
from trainmem.state.snapshot import State, capture

_COMMON_SLOTS = ("step", "mu_product", "eta", "mu")  # functions of the step count alone
# The other carriers are read from the live objects, which all replicas share.
_BATCHED = ("weights", "buffers", "gradients", "optimizer", "schedule")
PROBE_ROWS = 2**14  # of all replicas in one forward pass

Tensors = dict[Key, Tensor]
Groups = list[list[dict[str, Any]]]  # the hyperparameters of each optimizer's groups


class _Caller(nn.Module):
    """Lets `functional_call` run a function of the model, not only its `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[nn.Module], Any]) -> Any:
        return function(self.model)


class BatchedEngine(Engine):
    def __init__(self, loop: LoopEngine) -> None:
        check_batchable(loop.learner)
        self.loop, self.learner = loop, loop.learner
        self.probe, self.metrics, self.outputs = loop.probe, loop.metrics, loop.outputs
        self._caller = _Caller(self.learner.model)
        self._names = {id(p): name for name, p in self.learner.model.named_parameters()}
        self._weights = list(loop.base.only("weights"))
        self._buffers = [k for k, value in loop.base.only("buffers").items() if value is not None]
        # Built on a dummy: every step replaces the groups and the state.
        self._stacked_optimizers = [
            type(o)([torch.zeros(1)], lr=1.0) for o in self.learner.optimizers
        ]

    def start(self, replicas: int) -> State:
        return self._lifted(self.loop.base, replicas)

    def _lifted(self, state: State, replicas: int) -> State:
        stacked = {k: v.expand(replicas, *v.shape) for k, v in state.items() if _is_stacked(k, v)}
        kept = {key: value for key, value in state.items() if key.carrier != "gradients"}
        return State({**kept, **stacked})

    def reset(self, state: State, carriers: str | Iterable[str]) -> State:
        replicas = len(state[self._weights[0]])
        first = State({k: v[0] if _is_stacked(k, v) else v for k, v in state.items()})
        after = self.loop.reset(first, carriers)
        # What a reset writes is the same for every replica, so one replica shows all of it.
        touched = [k for k in {**first, **after} if k not in first or after.get(k) is not first[k]]
        return state.take_keys(touched, source=self._lifted(after, replicas))

    def mix(self, state: State, taken: Mapping[Key, np.ndarray], source: State) -> State:
        values = dict(
            state.take_keys([k for k, mask in taken.items() if mask.all()], source=source)
        )
        for key, mask in taken.items():
            if mask.any() and not mask.all():
                if not (_is_stacked(key, state.get(key)) and key in source):
                    raise NotBatchable(f"its repeats would differ in {key.path}")
                where = torch.as_tensor(mask, device=state[key].device)
                where = where.view(-1, *[1] * (state[key].ndim - 1))
                values[key] = torch.where(where, source[key], state[key])
        return State(values)

    def stacked(self, states: Sequence[State]) -> State:
        first, values = states[0], dict(self._lifted(states[0], len(states)))
        differing = {key for other in states[1:] for key in first.differences(other)}
        for key in (key for key in differing if key.carrier != "gradients"):
            if not all(_is_stacked(key, state.get(key)) for state in states):
                raise NotBatchable(f"its repeats would differ in {key.path}")
            values[key] = torch.stack([state[key] for state in states])
        if any(key.carrier not in _BATCHED for key in self.loop.base.differences(first)):
            raise NotBatchable(
                "a change reaches beyond the weights, the optimizer and the schedule"
            )
        return State(values)

    def track(
        self, state: State, phases: Sequence[Phase], draw: Draw, watch: ScoringPlan
    ) -> tuple[np.ndarray, State | None]:
        groups, schedule = self._schedule(state, common_steps(phases))
        if self.loop.device.type == "cpu":
            _keep_freed_memory()
            groups = list(map(self._fused, groups)) if watch.may_fuse else groups
        batches = (stack(column, self.loop.device) for column in zip(*phases, strict=True))
        stepping = self._stepping(state, None, batches, groups)
        values: Mapping[Key, Any] = state
        scores = []
        for done, reading in pairwise([0, *watch.readings]):
            try:
                *_, values = values, *islice(stepping, reading - done)
                scores.append(self._scores(values, watch.scorers))
            except RuntimeError as error:
                if all(values[key].isfinite().all() for key in self._weights):
                    raise
                raise NotBatchable("the loss raises an error once a repeat diverges") from error
        if watch.end:
            *_, values = stepping
        return np.stack(scores, axis=1), State({**values, **schedule}) if watch.end else None

    def _fused(self, groups: Groups) -> Groups:
        """Adam's fused kernel makes one pass over the stacked tensors, in place of eight."""
        plain = all(
            self.loop.base[k].dtype in (torch.float32, torch.float64) for k in self._weights
        )
        return [
            [{**group, "fused": True, "foreach": None} for group in groups]
            if plain and type(optimizer) in (optim.Adam, optim.AdamW)
            else groups
            for optimizer, groups in zip(self.learner.optimizers, groups, strict=True)
        ]

    def _scores(self, values: Mapping[Key, Any], scorers: Sequence[Scorer]) -> np.ndarray:
        model_values = {key: values[key] for key in self._weights}
        model_values.update((key, _dense(values[key])) for key in self._buffers)
        size = self._at_once(max(chunk.shape[0] for chunk in self.probe))
        replicas = len(model_values[self._weights[0]])
        size = size and -(-replicas // max(1, round(replicas / size)))  # no small last piece
        with evaluating([self.learner.model]):
            return scores(
                [self._each_replica(scorer, model_values, (), size) for scorer in scorers]
            )

    def _at_once(self, rows: int) -> int | None:
        """A few replicas at a time, so that their activations stay in the cache."""
        return max(1, PROBE_ROWS // rows) if self.loop.device.type == "cpu" else None

    def advance(self, states: Sequence[State], phases: Sequence[Phase], draw: Draw) -> list[State]:
        plan = common_steps(phases)
        batches = [stack(column, self.loop.device) for column in zip(*phases, strict=True)]
        ends = {}
        schedules: list[tuple[Any, tuple[list[Groups], dict[Key, Any]]]] = []
        for family in alike(states):
            first = None
            for state in family:
                known = (s for before, s in schedules if identical(before, state.only("schedule")))
                groups, schedule = next(known, None) or self._schedule(state, plan)
                schedules.append((state.only("schedule"), (groups, schedule)))
                first = first or self._gradient(state, batches[0])
                *_, end = self._stepping(state, first, batches, groups)
                ends[id(state)] = State({**end, **schedule})
        return [ends[id(state)] for state in states]

    def _schedule(self, state: State, plan: Sequence[Step]) -> tuple[list[Groups], dict[Key, Any]]:
        """Each step's hyperparameters, from the real schedulers stepping without gradients."""
        learner, by_step = self.learner, []
        self.loop.load(
            self.loop.base.take("schedule", source=state).take("gradients", source=state)
        )
        check_horizon(learner, plan)
        for step in plan:
            with overridden(learner.optimizers, learner.schedulers, step):
                by_step.append([[_fields(g) for g in o.param_groups] for o in learner.optimizers])
                for part in (
                    (*learner.optimizers, *learner.schedulers) if learner.schedulers else ()
                ):
                    part.step()
        return by_step, capture(self.loop.adapters).only("schedule")

    def _gradient(self, values: Any, batch: tuple[Any, list[Tensor]]) -> tuple[Tensors, Tensors]:
        """The gradients of the weights, and the buffers after the forward pass."""
        weights = {key: values[key].detach().requires_grad_() for key in self._weights}
        buffers = {key: _dense(values[key]) for key in self._buffers}
        template, stacked = batch

        def loss(model: nn.Module, *batch_tensors: Tensor) -> Tensor:
            return self.learner.loss(model, filled(template, batch_tensors))

        total = self._each_replica(loss, {**weights, **buffers}, stacked).sum()
        computed = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
        gradients = {key: g for key, g in zip(weights, computed, strict=True) if g is not None}
        return self._clipped(gradients), buffers

    def _clipped(self, gradients: Tensors) -> Tensors:
        if not self.learner.clip:
            return gradients
        held = {name for adapter in self.loop.optimizers for name in adapter.parameters}
        trained = {key: g for key, g in gradients.items() if key.name in held}
        norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in trained.values()])
        factor = (self.learner.clip / (norms.norm(dim=0) + 1e-6)).clamp(max=1)
        return {key: g * factor.view(-1, *[1] * (g.ndim - 1)) for key, g in trained.items()}

    def _stepping(
        self,
        state: State,
        first: tuple[Tensors, Tensors] | None,
        batches: Iterable[tuple[Any, list[Tensor]]],
        groups: Sequence[Groups],
    ) -> Iterator[dict[Key, Any]]:
        """One dict, updated in place: after each step, and then with the optimizer's slots."""
        values = {k: v for k, v in state.items() if k.carrier != "optimizer"}
        weights = {key.name: _dense(state[key]) for key in self._weights}
        values.update((key, weights[key.name]) for key in self._weights)
        owners = [adapter.owner for adapter in self.loop.optimizers]
        for stacked in self._stacked_optimizers:
            stacked.state.clear()
        for key, value in state.only("optimizer").items():
            if key.name in weights:
                self._stacked_optimizers[owners.index(key.owner)].state[weights[key.name]][
                    key.slot
                ] = _dense(value)
        for index, batch in enumerate(batches):
            gradients, buffers = first if first and not index else self._gradient(values, batch)
            values.update(buffers)
            for key in self._weights:
                gradient = gradients.get(key)
                weights[key.name].grad = (
                    None if gradient is None else _laid_out(gradient, not index)
                )
            self._update(weights, groups[index])
            yield values
        for name, weight in weights.items():
            weight.grad = None
            for owner, stacked in zip(owners, self._stacked_optimizers, strict=True):
                slots = stacked.state.get(weight, {})
                values.update((Key("optimizer", owner, name, slot), v) for slot, v in slots.items())
        yield values

    def _update(self, weights: dict[str, Tensor], groups: Groups) -> None:
        for stacked, real, fields in zip(
            self._stacked_optimizers, self.learner.optimizers, groups, strict=True
        ):
            held = ([self._names[id(p)] for p in group["params"]] for group in real.param_groups)
            stacked.param_groups = [
                {**group_fields, "params": [weights[name] for name in names if name in weights]}
                for group_fields, names in zip(fields, held, strict=True)
            ]
            stacked.step()

    def _each_replica(
        self,
        function: Callable[..., Tensor],
        values: Tensors,
        inputs: Sequence[Tensor],
        at_once: int | None = None,
    ) -> Tensor:
        def one(named: dict[str, Tensor], batch_tensors: Sequence[Tensor]) -> Tensor:
            return functional_call(
                self._caller, named, lambda model: function(model, *batch_tensors)
            )

        # The fused attention kernels have no batching rule.
        with sdpa_kernel(SDPBackend.MATH), RowsLast(isinstance(function, Scorer)):
            return vmap(one, chunk_size=at_once)(
                {f"model.{key.name}": v for key, v in values.items()}, inputs
            )

    def read(self, state: State, chunks: Sequence[Chunk], losses: bool) -> Reading:
        learner, device = self.learner, self.loop.device
        values = {key: state[key] for key in self._weights}
        values.update((key, _dense(state[key])) for key in self._buffers)

        def on(function: Callable[[nn.Module, Any], Any], chunk: Chunk) -> Tensor:
            batch, size = private_copy(chunk.batch, device), self._at_once(chunk.shape[0])
            return self._each_replica(
                lambda model: unmasked(function(model, batch)), values, (), size
            )

        with self.loop.probing(self.loop.base):
            replicas = len(values[self._weights[0]])
            rows = [chunk.rows(on(learner.predict, chunk), replicas) for chunk in chunks]
            sums = [widened(on(learner.loss, c)) * len(c.examples) for c in chunks if losses]
        total = torch.stack(sums).sum(0).reshape(replicas) if losses else None
        return Reading(rows[0] if len(rows) == 1 else torch.cat(rows, dim=1), total)


def _keep_freed_memory() -> None:
    """After one large block is freed, glibc keeps smaller ones, which saves their page faults."""
    torch.empty(30 * 2**20, dtype=torch.uint8)


def _is_stacked(key: Key, value: Any) -> bool:
    slot = key.carrier == "optimizer" and bool(key.name) and key.slot not in _COMMON_SLOTS
    return isinstance(value, Tensor) and (slot or key.carrier in ("weights", "buffers"))


def _dense(value: Any) -> Any:
    return (
        value.clone(memory_format=torch.contiguous_format) if isinstance(value, Tensor) else value
    )


def _laid_out(gradient: Tensor, shared: bool) -> Tensor:
    """In the weights' layout, as fused updates assume; copied if shared, as some write to it."""
    return _dense(gradient) if shared else gradient.contiguous()


def _fields(group: dict[str, Any]) -> dict[str, Any]:
    return {field: _dense(value) for field, value in group.items() if field != "params"}
