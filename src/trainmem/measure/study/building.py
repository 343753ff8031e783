"""From a cell's settings to the objects of a measurement: its learner, histories and probe."""

import inspect
import io
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, get_type_hints

import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn

from trainmem import histories
from trainmem.errors import InputError, check_choice
from trainmem.learner.batches import private_copy
from trainmem.learner.learner import Learner
from trainmem.learner.phase import Phase
from trainmem.learner.probe import DATASET_BATCH
from trainmem.learner.stepping import Stepper
from trainmem.measure.attribution.run import Attribution
from trainmem.measure.backflow.run import Backflow
from trainmem.measure.curve.run import MemoryCurve
from trainmem.measure.diagnostics import LONGEST, Diagnostics
from trainmem.measure.impact.run import Impact
from trainmem.measure.runner.counts import Counts
from trainmem.measure.runner.measurement import Histories, Measurement
from trainmem.measure.runner.seeds import MeasurementJob
from trainmem.measure.runner.work import built
from trainmem.measure.sensitivity.run import Sensitivity
from trainmem.measure.study.code import Code, is_own, resolve
from trainmem.measure.study.settings import Cell, Optimizer, Study, StudyRegime, short
from trainmem.measure.switch.run import Switch
from trainmem.measure.tomography.run import Tomography
from trainmem.state.inventory import as_list
from trainmem.state.rng import global_generators, global_state_preserved, reseed
from trainmem.zoo.augmentations import AUGMENTATIONS
from trainmem.zoo.data import Data, Examples
from trainmem.zoo.models import MODELS
from trainmem.zoo.optimizers import OPTIMIZERS

_KINDS: list[Any] = [Backflow, Attribution, MemoryCurve, Tomography, Switch, Sensitivity, Impact]
MEASUREMENTS = {kind.name: kind for kind in _KINDS}
DIAGNOSTIC_ROWS = 512


@dataclass
class Recipe:
    """All that any process needs to work on one cell."""

    study: Study
    cell: Cell
    code: Code
    data: Data

    @cached_property
    def datasets(self) -> tuple[Examples, Examples]:
        return self.data.datasets()

    @property
    def device(self) -> torch.device:
        automatic = "cuda" if torch.cuda.is_available() else "cpu"
        return torch.device(automatic if self.study.device == "auto" else self.study.device)

    def model(self) -> nn.Module:
        make = resolve(self.cell.model, MODELS, "model", self.code)
        model = make(self.data.x_train.shape[1:], self.data.classes)
        if not isinstance(model, nn.Module):
            raise InputError(
                f"{self.cell.model} must return a torch.nn.Module, given (shape, classes)."
            )
        return model.to(self.device).to(memory_format=torch.channels_last)

    def optimizer(self, settings: Optimizer, model: nn.Module) -> Any:
        make = resolve(settings.name, OPTIMIZERS, "optimizer", self.code)
        return make(model.parameters(), **settings.model_extra or {})

    def train_base(self, seed: int) -> bytes:
        """Train the model for `stage` epochs. Returns it as the cache stores it."""
        began, base, train = time.perf_counter(), self.study.base, self.datasets[0]

        def untrained(seed: int) -> Learner:
            model = self.model()
            return Learner(model, self.optimizer(base.optimizer or self.cell.optimizer, model))

        learner = built(untrained, seed)
        stepper, augment = Stepper(learner), self.augmentation(base.augmentation)
        groups = [group for optimizer in learner.optimizers for group in optimizer.param_groups]
        rates, per_epoch = [group["lr"] for group in groups], max(1, len(train) // base.batch_size)
        for epoch in range(self.cell.stage):
            batches = torch.randperm(len(train)).split(base.batch_size)[:per_epoch]
            for index, (x, y) in enumerate(train[rows] for rows in batches):
                done = (epoch + index / per_epoch) / self.cell.stage
                factor = (1 + math.cos(math.pi * done)) / 2 if base.schedule == "cosine" else 1
                for group, rate in zip(groups, rates, strict=True):
                    group["lr"] = rate * factor
                stepper.step(private_copy((augment(x), y), self.device))
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        states = [] if base.optimizer else [o.state_dict() for o in learner.optimizers]
        buffer, seconds = io.BytesIO(), time.perf_counter() - began
        torch.save(
            {"model": learner.model.state_dict(), "optimizers": states, "seconds": seconds}, buffer
        )
        return buffer.getvalue()

    def learner(self, seed: int, base: bytes | None) -> tuple[Learner, float]:
        """The learner to measure, and the seconds that its base took to train."""

        def untrained(seed: int) -> Learner:
            model = self.model()
            return Learner(model, self.optimizer(self.cell.optimizer, model), clip=self.study.clip)

        learner = built(untrained, seed)
        if self.study.freeze_batchnorm:
            for module in learner.model.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        if base is None:
            return learner, 0.0
        saved = torch.load(io.BytesIO(base), map_location="cpu", weights_only=True)
        learner.model.load_state_dict(saved["model"])
        for optimizer, state in zip(learner.optimizers, saved["optimizers"], strict=False):
            optimizer.load_state_dict(state)
        return learner, saved["seconds"]

    def augmentation(self, name: str) -> Callable[[Any], Any]:
        return resolve(name, AUGMENTATIONS, "augmentation", self.code)

    def probe(self, change: Callable[[Any], Any] = AUGMENTATIONS["none"]) -> list[Any]:
        x, y = self.datasets[1][: DIAGNOSTIC_ROWS if self.cell.diagnostics else None]
        with global_state_preserved():
            reseed(global_generators().values(), 0)
            x = change(x.clone())
        return list(zip(x.split(DATASET_BATCH), y.split(DATASET_BATCH), strict=True))

    def histories(self, regime: StudyRegime) -> Histories:
        train, shape = (
            self.datasets[0],
            regime.model_dump(include={"k", "b_steps", "overlap", "match", "reuse"}),
        )
        transforms = [self.augmentation(name) for name in (regime.a, regime.a_prime, regime.b)]
        makers: dict[str, Any] = {
            "augmentation": lambda data, **o: histories.augmentation(
                data, *transforms, per_row=False, **o
            ),
            "rows": histories.rows,
            "order": histories.order,
        }
        make = resolve(regime.histories, makers, "kind of histories", self.code)
        if regime.histories != "augmentation" and {regime.a, regime.a_prime, regime.b} != {"none"}:
            raise InputError(
                f"Regime {regime.name}: a, a_prime and b need histories = 'augmentation'."
            )
        draw = (
            make(train)
            if is_own(regime.histories)
            else make(train, batch_size=self.study.batch_size, **shape)
        )
        overrides = regime.model_dump(include={"lr", "momentum"}, exclude_none=True)
        return _WithOverrides(draw, overrides) if overrides else draw

    def measurement(self) -> Measurement:
        study, regime = self.study, self.cell.regime
        if self.cell.diagnostics:
            return Diagnostics(
                self.histories(
                    regime.model_copy(update={"k": max(LONGEST, regime.k), "b_steps": None})
                ),
                regime.k,
            )
        draw, options = self.histories(regime), dict(study.options)
        # The built-in histories give A, A′ and B; these measurements need other shapes.
        if study.measurement == "tomography" and not is_own(regime.histories):
            draw = partial(_first_two_named, draw)
        if study.measurement == "switch" and not is_own(regime.histories):
            draw, options["old_probe"] = partial(_only_b, draw), self.probe()
        if study.measurement == "impact":
            draw = draw if is_own(regime.histories) else partial(_only_b, draw)
            named = {short(c): self._own(c) if is_own(c) else c for c in _changes(study)}
            options["changes"] = named or None
            options["metric"] = self._own(options["metric"]) if "metric" in options else None
        return MEASUREMENTS[study.measurement](draw, **options)

    def _own(self, reference: str) -> Callable[..., Any]:
        return resolve(reference, {}, "function", self.code)

    def job(self) -> MeasurementJob:
        new_task = self.study.measurement == "switch"
        probe = self.probe(self.augmentation(self.cell.regime.b if new_task else "none"))
        return MeasurementJob(
            self.measurement(), probe, "loop" if self.cell.diagnostics else self.study.engine
        )


def counts(study: Study, cell: Cell) -> Counts:
    if cell.diagnostics:
        return Counts(study.seeds, study.diagnostics)
    return Counts(study.seeds, study.repeats, study.precision, study.early_stop)


def references(study: Study, cell: Cell) -> list[str]:
    regime, base = cell.regime, study.base
    optimizers = [optimizer.name for optimizer in (cell.optimizer, base.optimizer) if optimizer]
    return [
        cell.model,
        *optimizers,
        regime.histories,
        regime.a,
        regime.a_prime,
        regime.b,
        base.augmentation,
        *_changes(study),
        *([study.options["metric"]] if "metric" in study.options else []),
    ]


def _changes(study: Study) -> list[str]:
    given = study.options.get("changes", [])
    return [name if is_own(name) else name.lower() for name in as_list(given)]


def check_options(study: Study) -> None:
    check_choice("measurement", study.measurement, MEASUREMENTS)
    hints = get_type_hints(MEASUREMENTS[study.measurement].__init__)
    known = list(hints)[1:-1]  # without the histories and the return type
    hints |= {"changes": str | list[str], "metric": str}  # a file names its functions
    for name in study.options:
        check_choice(
            f"option of {study.measurement}",
            name,
            [n for n in known if n not in ("old_probe", "schedule")],
        )
    for name, value in study.options.items():
        try:
            TypeAdapter(hints[name]).validate_python(value, strict=True)
        except ValidationError as error:
            raise InputError(f"options.{name}: {error.errors()[0]['msg']}.") from None
    if study.measurement == "switch" and "lr" not in study.options:
        raise InputError("A switch needs the new phase's learning rate, as lr under [options].")
    for name in ("precision", "early_stop", "diagnostics"):
        if getattr(study, name) and study.measurement != "backflow":
            raise InputError(
                f"{name} belongs to the backflow measurement, not to {study.measurement}."
            )


def check_parts(recipe: Recipe) -> None:
    """Find a misspelt name or setting now, not after hours of base training."""
    resolve(recipe.cell.model, MODELS, "model", recipe.code)
    recipe.augmentation(recipe.study.base.augmentation)
    for settings in filter(None, (recipe.cell.optimizer, recipe.study.base.optimizer)):
        make = resolve(settings.name, OPTIMIZERS, "optimizer", recipe.code)
        known = list(inspect.signature(make).parameters.values())[1:]
        for name in settings.model_extra or ():
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known):
                check_choice(f"setting of {settings.name}", name, [p.name for p in known])
    with global_state_preserved():
        recipe.measurement().draw(0, 0)


class _WithOverrides:
    def __init__(self, draw: Histories, overrides: dict[str, float]) -> None:
        self._draw, self._overrides = draw, overrides
        self.description = getattr(draw, "description", "")

    def __call__(self, rng: Any) -> tuple[Phase, ...]:
        return tuple(Phase(batches, **self._overrides) for batches in self._draw(rng))


def _first_two_named(draw: Histories, rng: Any) -> dict[str, Any]:
    return dict(zip(("A", "A′"), draw(rng), strict=False))


def _only_b(draw: Histories, rng: Any) -> Any:
    return draw(rng)[2]
