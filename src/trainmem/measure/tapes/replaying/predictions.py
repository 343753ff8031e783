"""A Learner's `loss` and `predict` on recorded updates. Every rank gets the same answer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainmem.learner.batches import IGNORED_LABEL
from trainmem.learner.scoring import evaluating
from trainmem.measure.tapes.calls import Player
from trainmem.measure.tapes.replaying.passes import PredictionSource, RecordedPass
from trainmem.measure.tapes.replaying.replay import RecordedUpdate, TapeReplay
from trainmem.observe.compat.fsdp import reshard
from trainmem.state.ranks import gathered, rank_and_count

MOST_GATHERED = 2**24  # outputs of one probe batch that a rank receives


@dataclass
class Predictor:
    replay: TapeReplay
    roots: Sequence[nn.Module]
    frozen: Sequence[nn.Module]  # that the Learner does not hold, and so does not put in eval mode
    source: PredictionSource
    most_rows: int | None = None  # of one rank's outputs, if not all can be gathered
    in_training: Sequence[nn.Module] = ()  # that the script itself reads in training mode

    @contextmanager
    def reading(self) -> Iterator[None]:
        wanted = torch.is_grad_enabled()
        modes = [(module, module.training) for module in self.in_training]
        try:
            with evaluating(self.frozen), torch.set_grad_enabled(wanted):
                for module in self.in_training:
                    module.training = True
                yield
        finally:
            for module, mode in modes:
                module.training = mode
            for root in self.roots:
                reshard(root)

    def limit_gathering(self, outputs: Tensor) -> None:
        """From one batch's outputs. A gather pads every rank's part to the size of the largest."""
        count = rank_and_count()[1]
        values, classes = max(gathered((outputs.numel(), outputs.shape[-1])))
        if count > 1 and values * count > MOST_GATHERED:
            self.most_rows = max(1, MOST_GATHERED // count // classes)

    def _players(self, batch: RecordedUpdate) -> Iterator[tuple[RecordedPass, Player]]:
        self.replay.check(batch)
        # At position 0, or a loss's weight would differ from step to step.
        return (
            (recorded_pass, Player(0, batch.by_slot(), evaluating=True))
            for recorded_pass in batch.passes
        )

    def loss(self, model: Any, batch: RecordedUpdate) -> Tensor:
        with self.reading():
            loss = torch.stack(
                [recorded_pass.loss(player) for recorded_pass, player in self._players(batch)]
            ).mean()
        of_ranks = self.of_ranks(loss)
        return loss if of_ranks[0] is loss else torch.stack(of_ranks).mean()

    def predict(self, model: Any, batch: RecordedUpdate) -> Tensor | tuple[Tensor, Tensor]:
        outputs, masks = [], []
        with self.reading():
            for recorded_pass, player in self._players(batch):
                outputs.append(rows := recorded_pass.outputs(player, self.source))
                mask = recorded_pass.mask(self.source, player.data)
                fits = mask is not None and mask.shape == rows.shape[:-1]
                everything = torch.ones(rows.shape[:-1], dtype=torch.bool, device=rows.device)
                masks.append(mask.to(everything) if mask is not None and fits else everything)
        rows, kept = _joined(outputs, 0, classes=1), _joined(masks, False)
        if self.most_rows:
            stride = -(-kept.numel() // self.most_rows)
            rows, kept = rows.flatten(0, -2)[::stride].clone(), kept.flatten()[::stride].clone()
        return _joined(self.of_ranks(rows), 0, classes=1), _joined(self.of_ranks(kept), False)

    def labels(self, passes: Sequence[RecordedPass]) -> Tensor | None:
        """The measurement checks that they give the loss, before it uses them."""
        if self.most_rows:
            return None
        of_passes = [recorded_pass.labels(self.source) for recorded_pass in passes]
        of_passes = [labels for some in gathered(of_passes) for labels in some]
        known = [labels for labels in of_passes if labels is not None]
        alike = len({labels.ndim for labels in known}) == 1 and len(known) == len(of_passes)
        return _joined(known, IGNORED_LABEL) if alike and known[0].ndim else None

    def of_ranks(self, tensor: Tensor) -> list[Tensor]:
        if rank_and_count()[1] == 1:
            return [tensor]
        return [part.to(tensor.device) for part in gathered(tensor.detach().cpu())]


def _joined(parts: list[Tensor], padding: Any, classes: int = 0) -> Tensor:
    """Along the rows. Sequences are padded to one length, and other ragged shapes flattened."""
    if len(parts) == 1:
        return parts[0]
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(parts)
    if all(part.ndim == 2 + classes for part in parts):
        longest = max(part.shape[1] for part in parts)
        pads = [(0, 0) * classes + (0, longest - part.shape[1]) for part in parts]
        return torch.cat(
            [functional.pad(p, n, value=padding) for p, n in zip(parts, pads, strict=True)]
        )
    return torch.cat([part.flatten(0, -1 - classes) for part in parts])
