"""Ready-made histories over any `Dataset`, for the second argument of a measurement."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from trainmem.errors import InputError, check_count, check_phase_length
from trainmem.histories.sampling import Rows, with_input
from trainmem.state.rng import global_generators, preserved, reseed, seed_for
from trainmem.state.values import copied
from trainmem.stats.arguments import check_number

__all__ = ["augmentation", "batches", "datasets", "order", "rows"]

Augment = Callable[[Any], Any] | None
Collate = Callable[[list[Any]], Any] | None
_NONE = np.empty(0, dtype=int)


def rows(
    dataset: Any,
    *,
    k: int = 3,
    batch_size: int = 32,
    overlap: float = 0.0,
    match: bool = False,
    b_steps: int | None = None,
    reuse: bool = False,
    collate: Collate = None,
) -> "_Histories":
    """A and A′ train on different rows.

    Args:
        dataset: A `Dataset` with a length and rows by index.
        k: Updates in A and in A′.
        batch_size: Rows in a batch.
        overlap: The share of each batch of B that comes from the batch of A at the same step.
            B's other rows come from outside A and A′.
        match: Give each batch of B the classes of that batch of A.
        b_steps: Updates in B, if not `k`.
        reuse: Train on one batch for all of a phase's steps, as the published protocol does.
        collate: Makes a batch of a list of rows. By default torch's `default_collate`.

    Returns:
        A function `histories(rng)` that gives the batches of A, A′ and B.

    Example:
        >>> import numpy as np, torch, trainmem as tm
        >>> data = torch.utils.data.TensorDataset(torch.randn(300, 4), torch.randint(3, (300,)))
        >>> histories = tm.histories.rows(data)
        >>> a, a_prime, b = histories(np.random.default_rng(0))
        >>> len(a), len(b)
        (3, 3)
    """
    shape = _Shape(k, batch_size, overlap, match, b_steps, reuse, collate)
    return _Histories("rows", [Rows(dataset)] * 3, shape)


def order(
    dataset: Any,
    *,
    k: int = 3,
    batch_size: int = 32,
    overlap: float = 0.0,
    match: bool = False,
    b_steps: int | None = None,
    reuse: bool = False,
    collate: Collate = None,
) -> "_Histories":
    """A′ trains on A's batches in reverse order.

    Args:
        dataset: A `Dataset` with a length and rows by index.
        k: Updates in A and in A′.
        batch_size: Rows in a batch.
        overlap: The share of each batch of B that comes from the batch of A at the same step.
            B's other rows come from outside A and A′.
        match: Give each batch of B the classes of that batch of A.
        b_steps: Updates in B, if not `k`.
        reuse: Train on one batch for all of a phase's steps, as the published protocol does.
        collate: Makes a batch of a list of rows. By default torch's `default_collate`.

    Returns:
        A function `histories(rng)` that gives the batches of A, A′ and B.

    Example:
        >>> import numpy as np, torch, trainmem as tm
        >>> data = torch.utils.data.TensorDataset(torch.randn(300, 4), torch.randint(3, (300,)))
        >>> histories = tm.histories.order(data)
        >>> a, a_prime, b = histories(np.random.default_rng(0))
        >>> len(a), len(b)
        (3, 3)
    """
    shape = _Shape(k, batch_size, overlap, match, b_steps, reuse, collate)
    if k < 2 or reuse:
        raise InputError("Another order needs distinct batches: k of 2 or more, and reuse=False.")
    return _Histories("order", [Rows(dataset)] * 3, shape)


def augmentation(
    dataset: Any,
    a: Augment,
    a_prime: Augment,
    b: Augment = None,
    *,
    per_row: bool = True,
    k: int = 3,
    batch_size: int = 32,
    overlap: float = 0.0,
    match: bool = False,
    b_steps: int | None = None,
    reuse: bool = False,
    collate: Collate = None,
) -> "_Histories":
    """A and A′ train on the same rows under different transforms, with shared random draws.

    Args:
        dataset: A `Dataset` with a length and rows by index.
        a: The transform of A's inputs. None changes nothing.
        a_prime: That of A′.
        b: That of B, if not `a`.
        per_row: Whether a transform takes one row's input, or a batch's.
        k: Updates in A and in A′.
        batch_size: Rows in a batch.
        overlap: The share of each batch of B that comes from the batch of A at the same step.
            B's other rows come from outside A and A′.
        match: Give each batch of B the classes of that batch of A.
        b_steps: Updates in B, if not `k`.
        reuse: Train on one batch for all of a phase's steps, as the published protocol does.
        collate: Makes a batch of a list of rows. By default torch's `default_collate`.

    Returns:
        A function `histories(rng)` that gives the batches of A, A′ and B.

    Example:
        >>> import numpy as np, torch, trainmem as tm
        >>> data = torch.utils.data.TensorDataset(torch.randn(300, 4), torch.randint(3, (300,)))
        >>> histories = tm.histories.augmentation(data, None, torch.neg)
        >>> a, a_prime, b = histories(np.random.default_rng(0))
        >>> len(a), len(b)
        (3, 3)
    """
    shape = _Shape(k, batch_size, overlap, match, b_steps, reuse, collate)
    return _Histories("augmentation", [Rows(dataset)] * 3, shape, (a, a_prime, b or a), per_row)


def datasets(
    first: Any,
    second: Any,
    then: Any = None,
    *,
    k: int = 3,
    batch_size: int = 32,
    overlap: float = 0.0,
    match: bool = False,
    b_steps: int | None = None,
    reuse: bool = False,
    collate: Collate = None,
) -> "_Histories":
    """A and A′ train on different data sets.

    Args:
        first: The `Dataset` of A.
        second: That of A′.
        then: That of B, if not `first`.
        k: Updates in A and in A′.
        batch_size: Rows in a batch.
        overlap: The share of each batch of B that comes from the batch of A at the same step.
            B's other rows come from outside A and A′.
        match: Give each batch of B the classes of that batch of A.
        b_steps: Updates in B, if not `k`.
        reuse: Train on one batch for all of a phase's steps, as the published protocol does.
        collate: Makes a batch of a list of rows. By default torch's `default_collate`.

    Returns:
        A function `histories(rng)` that gives the batches of A, A′ and B.

    Example:
        >>> import numpy as np, torch, trainmem as tm
        >>> data = torch.utils.data.TensorDataset(torch.randn(300, 4), torch.randint(3, (300,)))
        >>> histories = tm.histories.datasets(data, data)
        >>> a, a_prime, b = histories(np.random.default_rng(0))
        >>> len(a), len(b)
        (3, 3)
    """
    shape = _Shape(k, batch_size, overlap, match, b_steps, reuse, collate)
    then = first if then is None else then
    known = {id(dataset): Rows(dataset) for dataset in (first, second, then)}
    return _Histories("datasets", [known[id(d)] for d in (first, second, then)], shape)


def batches(
    dataset: Any, *, steps: int, batch_size: int = 32, collate: Collate = None
) -> "_Epochs":
    """Ordinary training in shuffled epochs, for the `data` argument of `impact` and `switch`.

    Args:
        dataset: A `Dataset` with a length and rows by index.
        steps: How many updates. An epoch leaves out its last, smaller batch.
        batch_size: Rows in a batch.
        collate: Makes a batch of a list of rows. By default torch's `default_collate`.

    Returns:
        A function `data(rng)` that gives a list of batches.

    Example:
        >>> import numpy as np, torch, trainmem as tm
        >>> data = torch.utils.data.TensorDataset(torch.randn(300, 4), torch.randint(3, (300,)))
        >>> len(tm.histories.batches(data, steps=20)(np.random.default_rng(0)))
        20
    """
    check_phase_length("steps", steps)
    return _Epochs("batches", [Rows(dataset)], _Shape(steps, batch_size, collate=collate))


@dataclass(frozen=True)
class _Shape:
    k: int
    batch_size: int
    overlap: float = 0.0
    match: bool = False
    b_steps: int | None = None
    reuse: bool = False
    collate: Collate = None

    def __post_init__(self) -> None:
        check_phase_length("k", self.k)
        check_count("batch_size", self.batch_size)
        check_phase_length("b_steps", self.k if self.b_steps is None else self.b_steps)
        check_number("overlap", self.overlap)
        if not 0 <= self.overlap <= 1:
            raise InputError(f"overlap is a share from 0 to 1, not {self.overlap!r}.")


@dataclass(frozen=True)
class _Histories:
    kind: str
    data: Sequence[Rows]  # of A, A′ and B
    shape: _Shape
    augments: Sequence[Augment] = (None, None, None)
    per_row: bool = True

    @property
    def description(self) -> str:
        options = ", ".join(
            f"{n}={v}" for n, v in vars(self.shape).items() if v is not None and n != "collate"
        )
        names = [getattr(f, "__name__", type(f).__name__) if f else "none" for f in self.augments]
        transforms = f"{', '.join(names)}, " if any(self.augments) else ""
        return f"{self.kind}({transforms}{options})"

    def accumulated(self, batches: int) -> "_Histories":
        """For a Learner that makes one update of so many batches."""
        b_steps = self.shape.b_steps and self.shape.b_steps * batches
        return replace(self, shape=replace(self.shape, k=self.shape.k * batches, b_steps=b_steps))

    def cautions(self, probe: Sequence[Any]) -> list[str]:
        shared = max(data.count_in(probe) for data in {id(d): d for d in self.data}.values())
        overlap = (
            f"At least {shared} of the probe's rows also occur in the histories' data, so the "
            "branches may train on what they are compared on; use held-out rows."
        )
        return [overlap] if shared else []

    def __call__(self, rng: np.random.Generator) -> tuple[list[Any], list[Any], list[Any]]:
        # Transforms get keyed draws from the global generators, which the caller may be using.
        with preserved(global_generators() if any(self.augments) else {}):
            return self._drawn(rng)

    def _drawn(self, rng: np.random.Generator) -> tuple[list[Any], list[Any], list[Any]]:
        first, second, then = self.data
        shape, key = self.shape, int(rng.integers(2**62))
        size = (1 if shape.reuse else shape.k, shape.batch_size)
        a_rows = first.choose(rng, math.prod(size), _NONE).reshape(size)
        a = [self._load([(first, rows)]) for rows in a_rows]
        used = {id(first): a_rows.ravel()}
        if self.kind in ("rows", "datasets"):
            others = second.choose(rng, math.prod(size), used.get(id(second), _NONE))
            used[id(second)] = np.concatenate([used.get(id(second), _NONE), others])
            a_prime = [self._load([(second, rows)]) for rows in others.reshape(size)]
        else:
            a_prime = a[::-1] if self.kind == "order" else a
        b_steps = shape.b_steps or shape.k
        b = [
            self._load(self._b_rows(rng, a_rows[step % len(a_rows)], used.get(id(then), _NONE)))
            for step in range(1 if shape.reuse else b_steps)
        ]
        return (
            self._phase(a, shape.k, self.augments[0], (key, "a")),
            self._phase(a_prime, shape.k, self.augments[1], (key, "a")),
            self._phase(b, b_steps, self.augments[2], (key, "b")),
        )

    def _b_rows(
        self, rng: np.random.Generator, of_a: np.ndarray, avoid: np.ndarray
    ) -> list[tuple[Rows, np.ndarray]]:
        first, _, then = self.data
        count = math.floor(self.shape.overlap * len(of_a) + 1e-9)  # 0.29 × 100 is below 29
        shared, replaced = np.split(rng.permutation(of_a), [count]) if count else (_NONE, of_a)
        if self.shape.match:
            return [(first, shared), (then, then.choose_like(rng, first.labels[replaced], avoid))]
        return [(first, shared), (then, then.choose(rng, len(replaced), avoid))]

    @property
    def _whole_batches(self) -> bool:
        """Can a batch be indexed out of memory, with no work row by row?"""
        by_row = self.shape.collate or (self.per_row and any(self.augments))
        return self.data[0].in_memory and len(set(map(id, self.data))) == 1 and not by_row

    def _load(self, pieces: Sequence[tuple[Rows, np.ndarray]]) -> list[Any]:
        if self._whole_batches:
            return self.data[0].together(np.concatenate([rows for _, rows in pieces]))
        return [row for data, rows in pieces for row in data.row_by_row(rows)]

    def _phase(
        self, loaded: list[Any], steps: int, augment: Augment, key: tuple[int, str]
    ) -> list[Any]:
        return [
            self._batch(loaded[step % len(loaded)], augment, (*key, step)) for step in range(steps)
        ]

    def _batch(self, loaded: list[Any], augment: Augment, key: tuple[Any, ...]) -> Any:
        if augment and self.per_row:
            loaded = [_augmented(row, augment, (*key, index)) for index, row in enumerate(loaded)]
        batch = loaded if self._whole_batches else (self.shape.collate or _collated)(loaded)
        return _augmented(batch, augment, key) if augment and not self.per_row else batch


class _Epochs(_Histories):
    @property
    def description(self) -> str:
        return f"batches(steps={self.shape.k}, batch_size={self.shape.batch_size})"

    def __call__(self, rng: np.random.Generator) -> Any:
        (data,), steps, size = self.data, self.shape.k, self.shape.batch_size
        if not (per_epoch := len(data) // size):
            raise InputError(f"The data set has {len(data)} rows, too few for a batch of {size}.")
        counts = [min(per_epoch, steps - first) for first in range(0, steps, per_epoch)]
        chosen = np.concatenate([data.choose(rng, count * size, _NONE) for count in counts])
        return [self._batch(self._load([(data, r)]), None, ()) for r in chosen.reshape(-1, size)]


def _collated(rows: list[Any]) -> Any:
    try:
        return default_collate(rows)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The rows cannot be stacked into a batch ({error}); pass collate=, a function that "
            "pads a list of rows."
        ) from None


def _augmented(rows: Any, augment: Callable[[Any], Any], key: tuple[Any, ...]) -> Any:
    """On a copy, as a transform may work in place; keyed, so that A and A′ draw alike."""
    reseed(global_generators().values(), seed_for(*key))
    return with_input(rows, lambda given: augment(copied(given)))
