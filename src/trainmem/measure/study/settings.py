"""The study file: its keys, their defaults, and the cells that it spans."""

import difflib
import math
import sys
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from trainmem.errors import InputError, check_choice
from trainmem.measure.runner.counts import as_seeds
from trainmem.measure.study.code import is_own
from trainmem.state.values import fingerprint
from trainmem.zoo.regimes import REGIMES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PRESETS = Path(__file__).with_name("presets")
MAX_CELLS = 2000

_OneOrMany = BeforeValidator(lambda given: given if isinstance(given, list) else [given])
_Some = Field(min_length=1)


def _folded(given: Any) -> Any:
    """Built-in names are in lower case, and people write AdamW. Their own code keeps its case."""
    return given.lower() if isinstance(given, str) and not is_own(given) else given


def _folded_keys(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    keys = [key.lower() for key in given]
    if twice := [key for key in given if keys.count(key.lower()) > 1]:
        raise InputError(f"{twice[0]!r} and {twice[1]!r} are one key, given twice; keep one.")
    return dict(zip(keys, given.values(), strict=True))


_AnyCase, _KeysInAnyCase = BeforeValidator(_folded), BeforeValidator(_folded_keys)
_Name = Annotated[str, _AnyCase]
# A regime may have any name, but "Standard" must not become a new and empty one.
_RegimeName = Annotated[str, AfterValidator(lambda x: x.lower() if x.lower() in REGIMES else x)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        given = _folded_keys(given)
        if isinstance(given, dict):
            for key in given:
                check_choice("key", key, cls.model_fields)
        return given


class Optimizer(BaseModel):
    """Keys other than these go to the optimizer's constructor."""

    model_config = ConfigDict(extra="allow", frozen=True)
    name: _Name
    label: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {"name": given} if isinstance(given, str) else given
        # The user's own constructor may have keywords with capitals, which must reach it so.
        is_the_users = any(
            key.lower() == "name" and is_own(str(value)) for key, value in given.items()
        )
        kept = {
            k: v for k, v in given.items() if is_the_users and k.lower() not in cls.model_fields
        }
        return _folded_keys({k: v for k, v in given.items() if k not in kept}) | kept


class StudyRegime(_Table):
    name: _RegimeName
    like: _Name | None = None
    histories: _Name = "augmentation"
    k: PositiveInt = 3
    b_steps: PositiveInt | None = None
    a: _Name = "none"
    a_prime: _Name = "none"
    b: _Name = "none"
    overlap: float = Field(default=0.0, ge=0, le=1)
    match: bool = False
    reuse: bool = False
    lr: PositiveFloat | None = None
    momentum: float | None = Field(default=None, ge=0, lt=1)

    def resolved(self) -> "StudyRegime":
        """With a built-in regime's values wherever the file gives none."""
        if self.like or self.model_fields_set == {"name"}:
            check_choice("regime", self.like or self.name, REGIMES)
        given = self.model_dump(exclude_unset=True)
        return StudyRegime(**{**REGIMES.get(self.like or self.name, {}), **given})


class Base(_Table):
    optimizer: Optimizer | None = None
    schedule: Annotated[Literal["constant", "cosine"], _AnyCase] = "constant"
    augmentation: _Name = "none"
    batch_size: PositiveInt = 128


_Named = BeforeValidator(lambda given: {"name": given} if isinstance(given, str) else given)


class Study(_Table):
    measurement: _Name = "backflow"
    data: Annotated[list[Annotated[str, _Some]], _OneOrMany, _Some]  # "" would name the folder
    models: Annotated[list[_Name], _OneOrMany, _Some]
    optimizers: Annotated[list[Optimizer], _OneOrMany, _Some] = [Optimizer(name="protocol")]
    regimes: Annotated[list[Annotated[StudyRegime, _Named]], _OneOrMany, _Some] = [
        StudyRegime(name="rows")
    ]
    stages: Annotated[list[NonNegativeInt], _OneOrMany, _Some] = [3]
    seeds: Annotated[tuple[int, ...], BeforeValidator(as_seeds)] = (0, 1, 2, 3, 4)
    repeats: PositiveInt = 16
    precision: PositiveFloat | None = None
    early_stop: PositiveFloat | None = None
    diagnostics: NonNegativeInt = 0
    probe: PositiveInt = 2000
    train_rows: PositiveInt | None = None
    batch_size: PositiveInt = 32
    clip: PositiveFloat | None = None
    freeze_batchnorm: bool = False
    interval: _Name = "t"
    margin: Annotated[PositiveFloat | dict[str, PositiveFloat] | None, _KeysInAnyCase] = None
    engine: Annotated[Literal["auto", "loop", "batched"], _AnyCase] = "auto"
    device: Annotated[Literal["auto", "cpu", "cuda"], _AnyCase] = "auto"
    threads: PositiveInt = 1
    base: Base = Base()
    options: Annotated[dict[str, Any], _KeysInAnyCase] = {}


class Cell(NamedTuple):
    data: str
    model: str
    optimizer: Optimizer
    regime: StudyRegime
    stage: int
    diagnostics: bool = False

    @property
    def key(self) -> dict[str, Any]:
        optimizer = self.optimizer.label or short(self.optimizer.name)
        names = {"data": short(self.data), "model": short(self.model), "optimizer": optimizer}
        return {**names, "regime": self.regime.name, "stage": self.stage}

    @property
    def name(self) -> str:
        name = " / ".join(map(str, self.key.values()))
        return f"{name} (diagnostics)" if self.diagnostics else name

    @property
    def id(self) -> str:
        """Safe as a folder's name, whatever the user called the parts."""
        return fingerprint(self.name)


def short(reference: str) -> str:
    """The function of "file.py:function", the name of a file, or a built-in's name."""
    return (
        reference.rpartition(".py:")[2]
        if is_own(reference)
        else Path(reference).name.removesuffix(".npz")
    )


def cells(study: Study) -> list[Cell]:
    axes = (study.data, study.models, study.optimizers, study.regimes, study.stages)
    if (count := math.prod(len(axis) for axis in axes)) > MAX_CELLS:
        raise InputError(f"The study has {count:,} cells, and the limit is {MAX_CELLS:,}.")
    grid = [Cell(d, m, o, _for_optimizer(r, o), s) for d, m, o, r, s in product(*axes)]
    names = [cell.name for cell in grid]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(
            f"Two cells are both called {twice}; give an optimizer a label, or a regime another "
            "name."
        )
    return grid + [cell._replace(diagnostics=True) for cell in grid if study.diagnostics]


def _for_optimizer(regime: StudyRegime, optimizer: Optimizer) -> StudyRegime:
    """The published rates suit SGD with momentum. Other optimizers keep their own, unless told."""
    full = regime.resolved()
    set_by_optimizer = (
        {"lr", "momentum"} if optimizer.name != "protocol" else set(optimizer.model_extra or ())
    )
    told = regime.model_fields_set | ({"momentum"} if regime.name == "no-momentum" else set())
    return full.model_copy(update=dict.fromkeys(set_by_optimizer & {"lr", "momentum"} - told))


def locate(name: str) -> Path:
    """A study file, or a preset of that name."""
    presets = {file.stem: file for file in sorted(PRESETS.glob("*.toml"))}
    if Path(name).is_file() or name in presets:
        return Path(name) if Path(name).is_file() else presets[name]
    close = difflib.get_close_matches(name, presets, n=1)
    raise InputError(
        f"There is no study file {name}; the presets are {', '.join(close or presets)}."
    )


def read_study(file: Path, changes: dict[str, Any]) -> Study:
    try:
        typed = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        return Study(**{k: v for k, v in typed.items() if k.lower() not in changes}, **changes)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{file.name} is not valid TOML in UTF-8: {error}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"] if isinstance(part, str))
        message = first["msg"].removeprefix("Value error, ").rstrip(".")
        place = f"{file.name}, {where}" if where else file.name
        raise InputError(f"{place}: {message}.") from None
