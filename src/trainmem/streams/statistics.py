"""All that was estimated and tested on one log. The findings and the page are functions of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trainmem.streams.components import Component
from trainmem.streams.drift import Drift
from trainmem.streams.error_bars import ErrorBar
from trainmem.streams.mimic import StreamMimic
from trainmem.streams.order import OrderTest
from trainmem.streams.sequences import Sequences
from trainmem.streams.sharing import SharingTest


@dataclass(frozen=True, repr=False, eq=False)
class Statistics:
    log: Sequences
    first_order: StreamMimic
    mimic: StreamMimic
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
