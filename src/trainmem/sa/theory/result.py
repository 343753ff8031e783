"""What `sa.predict` and `sa.compare` return."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainmem.report.text import first_few
from trainmem.sa.results import ApproximationResult, Figures, Rows, point_text
from trainmem.sa.simulation.result import Simulation
from trainmem.sa.theory.ode import LimitSet
from trainmem.sa.theory.spread import Spread

MOST_DESCRIBED, LEAST_RUNS = 4, 10


@dataclass(frozen=True)
class Limit:
    """A place where runs may end, and the classes (numbered from 1) whose ODEs lead there."""

    place: LimitSet
    probability: float
    classes: list[int]
    spread: Spread = field(default_factory=Spread)

    @property
    def covariance(self) -> np.ndarray | None:
        """Of x at the last step; for a constant step, the stationary one. Of shape (d, d)."""
        return self.spread.covariance

    @property
    def shift(self) -> np.ndarray | None:
        """For a constant step, the stationary mean of x less the limit."""
        return self.spread.shift

    @property
    def kind(self) -> str:
        return self.place.kind

    @property
    def x(self) -> np.ndarray | None:
        """The point, or the centre of the cycle."""
        return self.place.points.mean(axis=0) if self.kind in ("point", "cycle") else None

    def __str__(self) -> str:
        if self.kind == "cycle":
            return f"a cycle of period {self.place.period:.4g} around {point_text(self.x)}"
        return {"diverges": "infinity", "unresolved": "unknown"}.get(self.kind) or point_text(
            self.x
        )

    def to_dict(self) -> dict[str, Any]:
        x = None if self.x is None else self.x.tolist()
        details = {"stability": self.place.stability or None, "period": self.place.period}
        return {
            "kind": self.kind,
            "x": x,
            "probability": self.probability,
            "classes": self.classes,
            "covariance": _listed(self.covariance),
            "shift": _listed(self.shift),
            "times_independent": self.spread.times_independent,
            "spread_is_exact": self.spread.exact,
            "spread_doubt": self.spread.doubt or None,
        } | details


def _listed(array: np.ndarray | None) -> list[Any] | None:
    return None if array is None else array.tolist()


def _variance(covariance: np.ndarray | None) -> float:
    return np.nan if covariance is None else float(np.trace(covariance))


def _spread_statement(limit: Limit, observed: str = "") -> tuple[str, str, str]:
    question, spread = f"How far from {limit} should they sit?", limit.spread
    if spread.covariance is None:
        return question, "Cannot tell.", f"{spread.note} {observed}".strip()
    variance, times = _variance(spread.covariance), spread.times_independent
    about = "" if spread.exact else "roughly " if spread.doubt else "about "
    total = "total " if len(spread.covariance) > 1 else ""
    answer = f"The {total}variance is {about}{variance:.3g}"
    if times is not None:
        same = abs(times - 1) < 0.05
        answer += ", as for" if same else f": {float(f'{times:.2g}'):g} times the variance of"
        answer += " independent noise"
    moved = spread.shift is not None and np.abs(spread.shift).max() > 1e-4 * variance**0.5 + 1e-6
    shift = f"Their mean is shifted by {point_text(spread.shift)}." if moved else ""
    sentences = [shift, "This is exact." if spread.exact else spread.note, spread.doubt, observed]
    return question, f"{answer}.", " ".join(filter(None, sentences))


def nearest_limit(limits: Sequence[Limit], runs: Simulation) -> np.ndarray:
    """The limit nearest to the end of each run, or -1 where none can be."""
    ends = np.nan_to_num(runs.points[:, -1])
    distances = np.array([np.full(len(ends), 1e300), *(x.place.distance(ends) for x in limits)])
    nearest = distances.argmin(axis=0) - 1
    for index, limit in enumerate(limits):
        if limit.kind in ("diverges", "unresolved"):
            nearest[nearest < 0] = index
    away = [index for index, limit in enumerate(limits) if limit.kind == "diverges"]
    nearest[runs.diverged] = away[0] if away else -1
    return nearest


def reached_limit(limits: Sequence[Limit], runs: Simulation) -> np.ndarray:
    """The same, but -1 for a run that is further off than its late movement can explain."""
    nearest, points = nearest_limit(limits, runs), np.nan_to_num(runs.points)
    late = points[:, np.searchsorted(runs.steps, runs.steps[-1] // 10, side="right") - 1 :]
    movement = np.linalg.norm(np.ptp(late, axis=1), axis=1)
    for index, limit in enumerate(limits):
        is_nearest = nearest == index
        if limit.x is not None and is_nearest.any():
            travel = np.linalg.norm(limit.x - points[0, 0])
            room = 3 * np.maximum(movement, np.median(movement[is_nearest])) + 1e-3 * travel + 1e-6
            nearest[is_nearest & (limit.place.distance(points[:, -1]) > room)] = -1
    return nearest


@dataclass(frozen=True, repr=False, eq=False)
class Prediction(ApproximationResult):
    """`limits` is empty where they form a continuum; `continuum` then holds a sample of them."""

    title = "Stochastic approximation, predicted"
    limits: list[Limit]
    equilibria: list[list[LimitSet]]  # of each class's ODE, stable or not
    probabilities_from: str  # "absorption", "sampled noise" or "simulation"
    continuum: np.ndarray | None
    steps: np.ndarray
    paths: list[np.ndarray]  # of each class's ODE from x0, at `steps`
    cautions: list[str]
    scope: str = ""  # the start that it holds for, as a sentence

    def _statements(self) -> list[tuple[str, str, str]]:
        return self._places() + [_spread_statement(self.limits[i]) for i in self._described()]

    def _described(self) -> list[int]:
        stable = [i for i, limit in enumerate(self.limits) if limit.place.stability == "stable"]
        return stable[:MOST_DESCRIBED]

    def _places(self) -> list[tuple[str, str, str]]:
        question = "Where should the runs end?"
        if self.continuum is not None:
            low, high = (
                point_text(np.nanquantile(self.continuum, q, axis=0)) for q in (0.05, 0.95)
            )
            detail = f"Nine in ten from {low} to {high}. {self.scope}"
            return [(question, "Anywhere in a continuum.", detail)]
        if all(limit.kind == "unresolved" for limit in self.limits):
            return [(question, "Cannot tell.", "")]
        others = [
            f"{point_text(zero.points[0])} ({zero.stability})"
            for zeros in self.equilibria
            for zero in zeros
            if zero.stability != "stable"
        ]
        detail = f"Equilibria that do not attract: {first_few(others, 6)}." if others else ""
        detail = f"{detail} {self.scope}".strip()
        if len(self.limits) == 1:
            lead = {"point": "At", "cycle": "On"}.get(self.limits[0].kind, "They diverge to")
            return [(question, f"{lead} {self.limits[0]}.", detail)]
        places = "; ".join(map(self._place_text, self.limits[:8]))
        if len(self.limits) > 8:
            places += "; …"
        return [(question, f"In one of {len(self.limits)} places.", f"{places}. {detail}")]

    def _place_text(self, limit: Limit) -> str:
        text = str(limit)
        if len(self.equilibria) > 1:
            text += f" (class {' or '.join(map(str, limit.classes))})"
        if np.isnan(limit.probability):
            return text
        about = "about " if self.probabilities_from != "absorption" else ""
        return f"{text} with probability {about}{limit.probability:.3g}"

    def _rows(self) -> Rows:
        return [
            {"limit": str(x), "stability": x.place.stability or None, "predicted": x.probability}
            | {"predicted variance": _variance(x.covariance)}
            for x in self.limits
        ]

    def _numbers(self) -> dict[str, Any]:
        return {
            "limits": [limit.to_dict() for limit in self.limits],
            "probabilities_from": self.probabilities_from or None,
            "continuum": None if self.continuum is None else self.continuum.tolist(),
            "equilibria": [
                {"class": number, "x": zero.points[0].tolist(), "stability": zero.stability}
                for number, zeros in enumerate(self.equilibria, start=1)
                for zero in zeros
            ],
        }

    def _figures(self) -> Figures:
        return self._figures_beside({})

    def _figures_beside(self, runs: dict[str, np.ndarray]) -> Figures:
        from trainmem.sa import plots

        places = [limit.place.points for limit in self.limits if limit.x is not None]
        return plots.path_figures(runs, self.steps, self.paths, places, self.continuum)


@dataclass(frozen=True, repr=False, eq=False)
class TheoryComparison(ApproximationResult):
    """The tracking error at a step is how far runs are from the ODE restarted one window before."""

    title = "Stochastic approximation beside its predicted limits"
    prediction: Prediction
    true: Simulation
    mimic: Simulation | None
    tracking_steps: np.ndarray
    tracking_error: np.ndarray
    mimic_tracking_error: np.ndarray
    cautions: list[str]

    def _statements(self) -> list[tuple[str, str, str]]:
        error = self.tracking_error[-1]
        tracking = (
            f"Tracking error over the last window: {error:.2g}." if np.isfinite(error) else ""
        )
        statements = [
            *self.prediction._places(),
            ("Where do they end?", self.true.summary(), tracking),
        ]
        limits = self.prediction.limits
        statements += [
            _spread_statement(limits[i], self._observed_text(i))
            for i in self.prediction._described()
        ]
        if self.mimic:
            statements.append(("And under the pooled Markov mimic?", self.mimic.summary(), ""))
        return statements

    def _offsets(self, index: int) -> np.ndarray | None:
        """The ends of the runs nearest to a point, relative to it. None if they are too few."""
        limits = self.prediction.limits
        ends = self.true.points[nearest_limit(limits, self.true) == index, -1]
        enough = limits[index].kind == "point" and len(ends) >= LEAST_RUNS
        return ends - limits[index].place.points[0] if enough else None

    def _observed_spread(self, index: int) -> dict[str, np.ndarray | None]:
        offsets = self._offsets(index)
        if offsets is None:
            return {"covariance": None, "shift": None}
        return {"covariance": np.atleast_2d(np.cov(offsets.T)), "shift": offsets.mean(axis=0)}

    def _observed_text(self, index: int) -> str:
        offsets = self._offsets(index)
        if offsets is None:
            return ""
        squares = ((offsets - offsets.mean(axis=0)) ** 2).sum(axis=1)
        variance, error = squares.sum() / (len(squares) - 1), squares.std() / len(squares) ** 0.5
        return (
            f"In {len(offsets):,} simulated runs the variance is {variance:.3g} (standard error "
            f"{error:.2g}), and the mean is off by {point_text(offsets.mean(axis=0))}."
        )

    def _rows(self) -> Rows:
        limits, rows = self.prediction.limits, self.prediction._rows()
        nearest, reached = nearest_limit(limits, self.true), reached_limit(limits, self.true)
        for index, (limit, row) in enumerate(zip(limits, rows, strict=True)):
            distances = limit.place.distance(self.true.points[nearest == index, -1])
            row["observed"] = float(np.mean(reached == index))
            placed = len(distances) and limit.x is not None
            row["median distance"] = float(np.median(distances)) if placed else np.nan
            row["predicted variance"] = row.pop("predicted variance")  # beside the observed one
            row["observed variance"] = _variance(self._observed_spread(index)["covariance"])
        return rows

    def _numbers(self) -> dict[str, Any]:
        return {
            **self.prediction._numbers(),
            "observed": [row["observed"] for row in self._rows()],
            "observed_spread": [
                {name: _listed(value) for name, value in self._observed_spread(index).items()}
                for index in range(len(self.prediction.limits))
            ],
            "true": self.true._numbers(),
            "mimic": self.mimic._numbers() if self.mimic else None,
            "tracking": {
                "steps": self.tracking_steps.tolist(),
                "true": self.tracking_error.tolist(),
                "mimic": self.mimic_tracking_error.tolist(),
            },
        }

    def _figures(self) -> Figures:
        from trainmem.sa import plots

        runs = {"true noise": self.true.points} | (
            {"mimic": self.mimic.points} if self.mimic else {}
        )
        figures = self.prediction._figures_beside(runs)
        if np.isfinite(self.tracking_error).any():
            errors = {"true noise": self.tracking_error, "mimic": self.mimic_tracking_error}
            figure = plots.lines(
                self.tracking_steps, errors, "Tracking error", "step", "distance", "xy"
            )
            figures.append(
                (figure, "Distance from the ODE, restarted from each run in each window.")
            )
        return figures
