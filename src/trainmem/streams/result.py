"""What `tm.stream` returns."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainmem.report.page import Finding, findings_text
from trainmem.streams import findings
from trainmem.streams.chain import normalised
from trainmem.streams.components import Component
from trainmem.streams.drift import Drift
from trainmem.streams.error_bars import ErrorBar
from trainmem.streams.mimic import Mimic, transition_counts
from trainmem.streams.order import OrderTest
from trainmem.streams.sequences import Sequences
from trainmem.streams.sharing import SharingTest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1


@dataclass(frozen=True, repr=False, eq=False)
class StreamResult:
    """Print it for the findings. `to_dict()` holds every number, under the user's labels."""

    log: Sequences
    first_order: Mimic
    mimic: Mimic
    order_tests: list[OrderTest]
    order: int | None
    order_within_runs: int | None
    states_only_test: OrderTest | None
    drift: Drift
    sharing: SharingTest | None
    components: list[Component]
    spread: bool
    error_bars: list[ErrorBar]
    settings: dict[str, Any]

    @property
    def states(self) -> list[str]:
        return list(self.first_order.chain.labels)

    @property
    def transition_matrix(self) -> np.ndarray:
        """The pooled first-order mimic. A state never seen to move on has a row of NaN."""
        return self.first_order.chain.matrix

    @property
    def order_test(self) -> OrderTest:
        """First against second order."""
        return self.order_tests[1]

    @property
    def findings(self) -> list[Finding]:
        return findings.findings(self)

    @property
    def cautions(self) -> list[str]:
        return findings.cautions(self)

    def __repr__(self) -> str:
        return f"{findings_text(self.findings, self.cautions)}\n{findings.extent(self.log)}"

    def to_dict(self) -> dict[str, Any]:
        first = self.first_order.to_dict()
        del first["next_states"]
        return {
            "format": FORMAT,
            "findings": [asdict(finding) for finding in self.findings],
            "cautions": self.cautions,
            "rows": len(self.log.states),
            "runs": len(self.log.run_names),
            "transitions": self.log.transitions,
            "missing": self.log.missing,
            **first,
            "higher_order_mimic": None
            if self.mimic.order == 1
            else {"order": self.mimic.order, **self.mimic.to_dict()},
            "order": self.order,
            "order_within_runs": self.order_within_runs,
            "order_test": asdict(self.order_test),
            "order_tests": [asdict(test) for test in self.order_tests],
            "drift_test": {"p": self.drift.p},
            "shared_law_test": asdict(self.sharing) if self.sharing else None,
            "components": [
                {"groups": part.groups, "stationary": part.stationary.tolist()}
                for part in self.components
            ],
            "error_bars": [asdict(bar) for bar in self.error_bars],
            "actions": self._actions(),
            "settings": self.settings,
        }

    def _actions(self) -> dict[str, Any] | None:
        if self.states_only_test is None:
            return None
        size = len(self.log.labels)
        kernels = normalised(transition_counts(self.log), np.nan).reshape(size, -1, size)
        return {
            "states_only_test": asdict(self.states_only_test),
            "transition_matrices": {
                name: kernels[:, index].tolist()
                for index, name in enumerate(self.log.action_labels)
            },
        }

    def plot(self) -> "Figure":
        """The transition graph, coloured by class."""
        from trainmem.streams.plots import transition_graph

        return transition_graph(self.mimic.chain, self.mimic.counts.sum(axis=1))

    def report(self, path: str | Path) -> Path:
        from trainmem.streams.report import page

        return page(self).write(path)
