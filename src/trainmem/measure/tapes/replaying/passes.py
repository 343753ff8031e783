"""The loss of a recorded forward pass, and the outputs from which it is computed."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from trainmem.measure.tapes.calls import Player, Program, RecordedCall, Slot
from trainmem.measure.tapes.containers import held_tensors
from trainmem.measure.tapes.recording.cutting import Tape, ancestors
from trainmem.observe.places import Location
from trainmem.state.ranks import gathered
from trainmem.state.values import leaves, tensors

Site = tuple[Location | None, Location | None]  # of a loss, and of its backward call
_CLASS_LOSSES = ("cross_entropy", "nll_loss", "log_softmax", "binary_cross_entropy_with_logits")


@dataclass(frozen=True)
class PredictionSource:
    """Where the predictions come from, in every pass of one kind."""

    name: str  # of the call
    line: str
    inner: nn.Module | None = None  # if the call returns nothing but its loss
    channels_first: bool = False
    is_ragged: bool = False  # its last axis varies in length, as log-probabilities by token do
    labels: int | None = None  # which of the pass's data


@dataclass(eq=False)
class RecordedPass:
    """All that one backward call needs."""

    calls: list[RecordedCall]
    losses: list[int]  # slots
    count: int  # of such passes in its update

    @cached_property
    def data(self) -> list[RecordedCall]:
        return [call for call in self.calls if call.constant]

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple(call.constant.value.shape for call in self.calls if call.constant)

    @property
    def has_class_loss(self) -> bool:
        return any(call.name in _CLASS_LOSSES for call in self.calls)

    @cached_property
    def _differentiates(self) -> bool:
        """As a gradient penalty does."""
        return any(
            call.kind == "backward" or call.function is torch.autograd.grad for call in self.calls
        )

    @cached_property
    def _program(self) -> Program:
        returned: Any = (tuple(map(Slot, self.losses)), {})
        return Program(
            [
                *self.calls,
                RecordedCall("result", "loss", _sum, returned, reads=self.losses, grad=True),
            ]
        )

    def loss(self, player: Player) -> Tensor:
        """In the units of the whole update, of which this pass has a share."""
        wanted = torch.is_grad_enabled()
        with torch.set_grad_enabled(wanted or self._differentiates):
            loss = player.play(self._program) * self.count
        return loss if wanted else loss.detach()

    def call_of(self, source: PredictionSource) -> RecordedCall:
        alike = [
            call for call in self.calls if (call.name, call.line) == (source.name, source.line)
        ]
        return alike[-1] if alike else self._program.calls[-1]

    def outputs(self, player: Player, source: PredictionSource) -> Tensor:
        """Of shape (..., classes), or (..., values)."""
        call, calls = self.call_of(source), self._program.calls
        inner: list[Any] = []
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._differentiates))
            if source.inner is not None:
                stack.enter_context(
                    source.inner.register_forward_hook(lambda *a: inner.append(a[2]))
                )
            result = player.play(Program(calls[: calls.index(call) + 1]))
        chosen = _chosen(inner[-1]) if inner else _chosen(result, self.used_results(call))
        outputs = (held_tensors(result)[0] if chosen is None else chosen).detach()
        if source.is_ragged:
            return outputs.reshape(*outputs.shape, 1)
        if source.channels_first:
            return outputs.movedim(1, -1)
        return outputs.reshape(-1, 1) if outputs.ndim < 2 else outputs

    def used_results(self, call: RecordedCall) -> list[int]:
        read = {slot for later in self.calls for slot in later.reads}
        return [index for index, slot in enumerate(call.results) if slot in read]

    def mask(self, source: PredictionSource, data: Mapping[int, Tensor]) -> Tensor | None:
        """What the module was told is padding."""
        for part in (*self.call_of(source).arguments[0], self.call_of(source).arguments[1]):
            given = part.get("attention_mask") if isinstance(part, Mapping) else None
            if isinstance(given, Slot):
                return data.get(given.number)
        return None

    def labels(self, source: PredictionSource) -> Tensor | None:
        known = source.labels is not None and source.labels < len(self.data)
        constant = self.data[source.labels or 0].constant if known else None
        return constant.value if constant and constant.value.dtype is torch.int64 else None


def _sum(*losses: Tensor) -> Tensor:
    return torch.stack(
        [loss.float().sum() if loss.element_size() < 4 else loss.sum() for loss in losses]
    ).sum()


def _backward_calls(tape: Tape) -> list[tuple[RecordedCall, Site]]:
    """One helper may call `backward` for several losses, so the line of the loss counts too."""
    lines: dict[int | None, Location | None] = {}
    backward_calls = []
    for call in tape.calls:
        origin = lines.get(call.reads[0]) if call.reads else None
        lines.update(dict.fromkeys(call.results, origin if call.name == "scale" else call.location))
        if call.kind == "backward":
            backward_calls.append((call, (origin, call.location)))
    return backward_calls


def loss_site(tapes: Sequence[Tape]) -> Site:
    """Of several losses, as a GAN has, the last that every update computes."""
    sites = [[site for _, site in _backward_calls(tape)] for tape in tapes]
    common = [site for site in sites[0] if all(site in others for others in sites)]
    return (common or [site for some in sites for site in some] or [(None, None)])[-1]


def passes_of(tape: Tape, groups: Mapping[int, int], site: Site) -> list[RecordedPass]:
    every = _backward_calls(tape)
    backwards = [call for call, where in every if where == site] or [every[-1][0]]
    return [_pass(tape, backward, groups, len(backwards)) for backward in backwards]


def _pass(
    tape: Tape, backward: RecordedCall, groups: Mapping[int, int], count: int
) -> RecordedPass:
    earlier = tape.calls[: tape.calls.index(backward)]
    scaled = {
        call.results[0]: call.reads[0] for call in earlier if call.name == "scale" and call.reads
    }
    slots = [leaf.number for leaf in leaves(backward.arguments[0][:1]) if type(leaf) is Slot]
    losses = [scaled.get(slot, slot) for slot in slots]
    needed = ancestors(earlier, groups, lambda call: any(slot in losses for slot in call.results))
    kept = set(map(id, needed))
    following = None
    for call in reversed(earlier):  # a module's call comes with the settings before it
        if call.kind != "setting":
            following = call
        elif id(following) in kept:
            kept.add(id(call))
    return RecordedPass([call for call in earlier if id(call) in kept], losses, count)


def _chosen(result: Any, used: Collection[int] = ()) -> Tensor | None:
    """The logits, or else the first tensor with rows, by preference one that the loss reads."""
    named = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
    every = held_tensors(result)
    if isinstance(named, Tensor) and any(named is tensor for tensor in every):
        return named
    others = tensors(result) if isinstance(result, Mapping) else every  # and not a key-value cache
    ranked = [*(every[index] for index in used if index < len(every)), *others]
    return next(
        (tensor for tensor in ranked if tensor.ndim > 1 and tensor.is_floating_point()), None
    )


def find_source(passes: Sequence[RecordedPass], trained: Collection[int]) -> PredictionSource:
    source = _find_source(passes[0], trained)
    # Every rank makes as many passes, whatever shapes it has.
    if any(gathered(len({recorded_pass.shapes for recorded_pass in passes}) > 1)):
        widths = {
            recorded_pass.outputs(Player(evaluating=True), source).shape[-1]
            for recorded_pass in passes
        }
        return replace(source, is_ragged=len(set().union(*gathered(widths))) > 1)
    return source


def _find_source(first: RecordedPass, trained: Collection[int]) -> PredictionSource:
    """The last call on the way to the loss that applies trained weights to data."""
    shapes: dict[RecordedCall, torch.Size] = {}
    inner: dict[RecordedCall, tuple[nn.Module, torch.Size]] = {}
    latest: list[tuple[nn.Module, torch.Size]] = []
    of_classes: list[torch.Size] = []
    player = Player(evaluating=True)

    def after_inner(module: nn.Module, _: Any, result: Any) -> None:
        if (outputs := _chosen(result)) is not None and next(module.parameters(), None) is not None:
            latest[:] = [(module, outputs.shape)]

    def after_call(call: RecordedCall, result: Any) -> None:
        if (outputs := _chosen(result, first.used_results(call))) is not None:
            shapes[call] = outputs.shape
        elif latest:
            inner[call] = latest[0]
        latest.clear()
        if call.name in _CLASS_LOSSES and call.reads:
            of_classes.append(player.slots[call.reads[0]].shape)

    player.after = after_call
    with nn.modules.module.register_module_forward_hook(after_inner):
        first.loss(player)
    for call in reversed(list(_applying_weights(first, trained, bool(of_classes)))):
        if call in shapes:
            return _source(first, call, None, shapes[call], of_classes)
    for call, (module, shape) in reversed(inner.items()):
        return _source(first, call, module, shape, of_classes)
    return PredictionSource("loss", first.calls[-1].line)


def _applying_weights(
    first: RecordedPass, trained: Collection[int], classifies: bool
) -> Iterator[RecordedCall]:
    from_data: set[int | None] = set()
    is_evaluation = not any(call.grad for call in first.calls)
    for call in first.calls:
        if call.kind in ("data", "module") or from_data.intersection(call.reads):
            from_data.update(call.results)
            weights = (
                list(call.module.parameters())
                if call.module is not None
                else tensors(call.arguments)
            )
            # A frozen model may classify what a trained prompt gave it, or only judge an image.
            is_trained = any(id(weight) in trained for weight in weights)
            if (call.grad or is_evaluation) and (is_trained or (weights and classifies)):
                yield call


def _source(
    first: RecordedPass,
    call: RecordedCall,
    inner: nn.Module | None,
    shape: torch.Size,
    of_classes: list[torch.Size],
) -> PredictionSource:
    data = [datum.constant.value for datum in first.data if datum.constant]
    whole = {index: value.shape for index, value in enumerate(data) if value.dtype is torch.int64}
    by_pixel = (shape[0], *shape[2:])
    channels_first = len(shape) > 2 and shape in of_classes and by_pixel in whole.values()
    rows = by_pixel if channels_first else shape[:-1]
    fitting = [index for index, size in whole.items() if size == rows]
    named = call.arguments[1].get("labels")
    given = [
        i for i in fitting if isinstance(named, Slot) and first.data[i].results[0] == named.number
    ]
    labels = (given or fitting)[-1] if fitting else None
    return PredictionSource(call.name, call.line, inner, channels_first, labels=labels)
