"""What a scenario returns: predicted values beside observed ones."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from scipy import special

from trainmem.report.page import Finding, answer_alone
from trainmem.sa.results import ApproximationResult, Figures, Rows
from trainmem.sa.theory.result import TheoryComparison, nearest_limit
from trainmem.stats.intervals import t_interval


@dataclass(frozen=True)
class Check:
    """`low` and `high` are a 95% interval for the observed value, over independent runs."""

    quantity: str
    predicted: float
    observed: float
    low: float = np.nan
    high: float = np.nan


def mean_check(quantity: str, predicted: float, values: np.ndarray) -> Check:
    mean, low, high, *_ = t_interval(values)
    return Check(quantity, float(predicted), mean, low, high)


def share_check(quantity: str, predicted: float, hits: np.ndarray) -> Check:
    """With Clopper and Pearson's interval."""
    yes, no = int(hits.sum()), int((~hits).sum())
    low = float(special.betaincinv(yes, no + 1, 0.025)) if yes else 0.0
    high = float(special.betaincinv(yes + 1, no, 0.975)) if no else 1.0
    return Check(quantity, float(predicted), float(hits.mean()), low, high)


def limit_checks(comparison: TheoryComparison) -> list[Check]:
    """Each predicted limit, and its probability unless that was itself simulated."""
    limits, checks = comparison.prediction.limits, []
    simulated = comparison.prediction.probabilities_from == "simulation"
    nearest = nearest_limit(limits, comparison.true)
    for index, limit in enumerate(limits):
        name = f"limit {index + 1}" if len(limits) > 1 else "limit"
        if limit.x is not None and (nearest == index).any():
            checks.append(mean_check(name, limit.x[0], comparison.true.final[nearest == index]))
        if len(limits) > 1:
            chance = np.nan if simulated else limit.probability
            checks.append(share_check(f"chance of {name}", chance, nearest == index))
    return checks


@dataclass(frozen=True)
class ScenarioEvidence:
    checks: list[Check]
    figures: Callable[[], Figures]
    statements: list[tuple[str, str, str]] = field(default_factory=list)

    @classmethod
    def of(cls, result: ApproximationResult, checks: list[Check]) -> "ScenarioEvidence":
        return cls(checks, result._figures, result._statements())


@dataclass(frozen=True, repr=False, eq=False)
class ScenarioResult(ApproximationResult):
    title = "A scenario of stochastic approximation"
    name: str
    idea: str
    parameters: dict[str, Any]
    evidence: ScenarioEvidence
    cautions: list[str]

    def _statements(self) -> list[tuple[str, str, str]]:
        headline, _, setting = self.idea.partition("\n")
        for name, value in self.parameters.items():
            setting = setting.replace(f"`{name}`", f"{name} = {value:g}")
        return [(f"{self.name}:", headline, " ".join(setting.split())), *self.evidence.statements]

    @property
    def findings(self) -> list[Finding]:
        """The table has the figures, so of the evidence only the answers are printed."""
        idea, *evidence = super().findings
        return [idea, *map(answer_alone, evidence)]

    def _rows(self) -> Rows:
        return [asdict(check) for check in self.evidence.checks]

    def _page_settings(self) -> dict[str, Any]:
        return self.parameters

    def _numbers(self) -> dict[str, Any]:
        return {"scenario": self.name, "parameters": self.parameters, "checks": self._rows()}

    def _figures(self) -> Figures:
        return self.evidence.figures()
