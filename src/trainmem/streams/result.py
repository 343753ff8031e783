"""What `tm.stream` returns."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from trainmem.report.base import BaseResult
from trainmem.report.page import Finding, Section
from trainmem.streams import findings
from trainmem.streams.chain import normalised
from trainmem.streams.mimic import transition_counts
from trainmem.streams.statistics import Statistics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1


@dataclass(frozen=True, repr=False, eq=False)
class StreamResult(Statistics, BaseResult):
    """Print it for the findings. `to_dict()` holds every number, under the user's labels."""

    title = "Memory in a stream"

    @property
    def findings(self) -> list[Finding]:
        return findings.findings(self)

    @property
    def cautions(self) -> list[str]:
        return findings.cautions(self)

    def _findings_and_cautions(self) -> tuple[Sequence[Finding], Sequence[str]]:
        return self.findings, self.cautions

    def _footer(self) -> str:
        return f"\n{findings.extent(self.log)}"

    def _page_settings(self) -> dict[str, Any]:
        return {"read": findings.extent(self.log), **self.settings}

    def sections(self) -> list[Section]:
        from trainmem.streams.sections import sections  # which imports matplotlib

        return sections(self)

    def to_dict(self) -> dict[str, Any]:
        first = self.first_order.to_dict()
        del first["next_states"]
        return {
            "format": FORMAT,
            "findings": [asdict(finding) for finding in self.findings],
            "cautions": self.cautions,
            "rows": len(self.log.states),
            "rows_read": self.log.rows_read,
            "left_out": self.log.left_out,
            "unseen": list(self.log.unseen),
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

    def _figure(self) -> "Figure":
        """The transition graph, coloured by class. It is drawn without the other figures."""
        from trainmem.streams.plots import transition_graph

        return transition_graph(self.mimic.chain, self.mimic.counts.sum(axis=1))
