"""What simulations, predictions and comparisons return."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

if TYPE_CHECKING:  # pandas and matplotlib are slow to import, and a simulation needs neither
    from matplotlib.figure import Figure

    from trainmem.report.page import Finding
    from trainmem.sa.theory.ode import LimitSet

FORMAT = 1
Rows = list[dict[str, Any]]
Figures = list[tuple["Figure", str]]


def point_text(point: Any) -> str:
    numbers = [f"{round(float(value), 6) + 0.0:.4g}" for value in np.atleast_1d(point)]
    more = ", …" if len(numbers) > 8 else ""
    return numbers[0] if len(numbers) == 1 else f"({', '.join(numbers[:8])}{more})"


class Result(ABC):
    """A finding in plain words, then a table; as text, as JSON or as a page."""

    title: ClassVar[str]
    cautions: list[str]

    @abstractmethod
    def _statements(self) -> list[tuple[str, str, str]]:
        """Each finding's question, answer and detail."""

    @abstractmethod
    def _numbers(self) -> dict[str, Any]: ...

    @abstractmethod
    def _figures(self) -> Figures: ...

    def _rows(self) -> Rows:
        return []

    def _settings(self) -> dict[str, Any]:
        return {}

    @property
    def findings(self) -> list["Finding"]:
        from trainmem.report.page import Finding

        return [Finding(*statement) for statement in self._statements()]

    @property
    def frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self._rows())

    def __repr__(self) -> str:
        from trainmem.report.page import findings_text
        from trainmem.report.tables import table_text

        text = findings_text(self.findings, self.cautions)
        return f"{text}\n\n{table_text(self.frame)}" if self._rows() else text

    def to_dict(self) -> dict[str, Any]:
        findings = [asdict(finding) for finding in self.findings]
        return {
            "format": FORMAT,
            "findings": findings,
            "cautions": self.cautions,
            **self._numbers(),
        }

    def plot(self) -> "Figure":
        return self._figures()[0][0]

    def report(self, path: str | Path) -> Path:
        from trainmem.report.page import Page, Section

        table = self.frame if self._rows() else None
        evidence = Section("Evidence", figures=self._figures(), table=table)
        return Page(self.title, self.findings, self.cautions, [evidence], self._settings()).write(
            path
        )


@dataclass(frozen=True, repr=False, eq=False)
class Simulation(Result):
    """`paths[run, i]` is x at `steps[i]`: a number or a vector, as x0 was. NaN once diverged."""

    title = "Stochastic approximation, simulated"
    steps: np.ndarray
    times: np.ndarray  # the sum of the step sizes before each kept step
    paths: np.ndarray
    diverged_at: np.ndarray  # the step, or 0
    compiled: bool
    cautions: list[str]

    @property
    def final(self) -> np.ndarray:
        return self.paths[:, -1]

    @property
    def diverged(self) -> np.ndarray:
        return self.diverged_at > 0

    @property
    def points(self) -> np.ndarray:
        """The paths with an axis of coordinates, even if x is a number."""
        return self.paths.reshape(*self.paths.shape[:2], -1)

    def summary(self) -> str:
        ends = self.points[~self.diverged, -1]
        if not len(ends):
            return "Nowhere: every run diverged."
        if len(ends) == 1:
            return f"At {point_text(ends[0])}."
        low, high = (point_text(np.quantile(ends, q, axis=0)) for q in (0.05, 0.95))
        return f"Nine in ten between {low} and {high}; the mean is {point_text(ends.mean(axis=0))}."

    def _statements(self) -> list[tuple[str, str, str]]:
        extent = f"{len(self.paths):,} runs of {self.steps[-1]:,} steps"
        how = "compiled" if self.compiled else "in plain Python"
        return [("Where do the runs end?", self.summary(), f"{extent}, {how}.")]

    def _numbers(self) -> dict[str, Any]:
        ends = {"final": self.final.tolist(), "diverged_at": self.diverged_at.tolist()}
        return {"steps": int(self.steps[-1]), "compiled": self.compiled, **ends}

    def _figures(self) -> Figures:
        from trainmem.sa import plots

        return plots.path_figures(self, None, None)


@dataclass(frozen=True)
class Limit:
    """A place where runs may end, and the classes (numbered from 1) whose ODEs lead there."""

    place: "LimitSet"
    probability: float
    classes: list[int]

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
        } | details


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


@dataclass(frozen=True, repr=False, eq=False)
class Prediction(Result):
    """`limits` is empty where they form a continuum; `continuum` then holds a sample of them."""

    title = "Stochastic approximation, predicted"
    limits: list[Limit]
    equilibria: list[list["LimitSet"]]  # of each class's ODE, stable or not
    probabilities_from: str  # "absorption", "sampled noise" or "simulation"
    continuum: np.ndarray | None
    steps: np.ndarray
    paths: list[np.ndarray]  # of each class's ODE from x0, at `steps`
    cautions: list[str]

    def _statements(self) -> list[tuple[str, str, str]]:
        question = "Where should the runs end?"
        if self.continuum is not None:
            low, high = (
                point_text(np.nanquantile(self.continuum, q, axis=0)) for q in (0.05, 0.95)
            )
            return [(question, "Anywhere in a continuum.", f"Nine in ten from {low} to {high}.")]
        if all(limit.kind == "unresolved" for limit in self.limits):
            return [(question, "Cannot tell.", "")]
        others = [
            f"{point_text(zero.points[0])} ({zero.stability})"
            for zeros in self.equilibria
            for zero in zeros
            if zero.stability != "stable"
        ]
        detail = f"Equilibria that do not attract: {', '.join(others[:6])}." if others else ""
        if len(self.limits) == 1:
            lead = {"point": "At", "cycle": "On"}.get(self.limits[0].kind, "They diverge to")
            return [(question, f"{lead} {self.limits[0]}.", detail)]
        places = "; ".join(f"{x} with probability {x.probability:.3g}" for x in self.limits[:8])
        return [(question, f"In one of {len(self.limits)} places.", f"{places}. {detail}".strip())]

    def _rows(self) -> Rows:
        return [
            {"limit": str(x), "stability": x.place.stability or None, "predicted": x.probability}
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
        from trainmem.sa import plots

        return plots.path_figures(None, None, self)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Result):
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
        found = [
            *self.prediction._statements(),
            ("Where do they end?", self.true.summary(), tracking),
        ]
        if self.mimic:
            found.append(("And under the pooled Markov mimic?", self.mimic.summary(), ""))
        return found

    def _rows(self) -> Rows:
        limits, rows = self.prediction.limits, self.prediction._rows()
        nearest = nearest_limit(limits, self.true)
        for index, (limit, row) in enumerate(zip(limits, rows, strict=True)):
            distances = limit.place.distance(self.true.points[nearest == index, -1])
            row["observed"] = float(np.mean(nearest == index))
            placed = len(distances) and limit.x is not None
            row["median distance"] = float(np.median(distances)) if placed else np.nan
        return rows

    def _numbers(self) -> dict[str, Any]:
        return {
            **self.prediction._numbers(),
            "observed": [row["observed"] for row in self._rows()],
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

        figures = plots.path_figures(self.true, self.mimic, self.prediction)
        if np.isfinite(self.tracking_error).any():
            errors = {"true noise": self.tracking_error, "mimic": self.mimic_tracking_error}
            figure = plots.lines(
                self.tracking_steps, errors, "Tracking error", "step", "distance", "xy"
            )
            figures.append(
                (figure, "Distance from the ODE, restarted from each run in each window.")
            )
        return figures
