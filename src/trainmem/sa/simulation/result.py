"""What `sa.simulate` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trainmem.sa.results import ApproximationResult, Figures, point_text


@dataclass(frozen=True, repr=False, eq=False)
class Simulation(ApproximationResult):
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
        rest = ""
        if self.diverged.any():
            rest = f" That leaves out {self.diverged.sum():,} that diverged."
        if len(ends) == 1:
            return f"At {point_text(ends[0])}.{rest}"
        most, tail = ("Nine in ten", 0.05) if len(ends) >= 20 else ("All", 0)
        low, high = (point_text(np.quantile(ends, q, axis=0)) for q in (tail, 1 - tail))
        where = " in each coordinate" if ends.shape[1] > 1 else ""
        mean = point_text(ends.mean(axis=0))
        return f"{most} between {low} and {high}{where}; the mean is {mean}.{rest}"

    def _statements(self) -> list[tuple[str, str, str]]:
        start = point_text(self.points[0, 0])
        extent = f"{len(self.paths):,} runs of {self.steps[-1]:,} steps from x0 = {start}"
        how = "compiled" if self.compiled else "in plain Python"
        return [("Where do the runs end?", self.summary(), f"{extent}, {how}.")]

    def _numbers(self) -> dict[str, Any]:
        ends = {"final": self.final.tolist(), "diverged_at": self.diverged_at.tolist()}
        return {"steps": int(self.steps[-1]), "compiled": self.compiled, **ends}

    def _figures(self) -> Figures:
        from trainmem.sa import plots

        return plots.path_figures({"true noise": self.points}, self.steps)
