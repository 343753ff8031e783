"""The repeated updates under noise: a fault is seen, and rounding raises no alarm."""

import runpy
from pathlib import Path

import pytest

from trainmem.records.rows import Row
from trainmem.watching.findings import Doubt
from trainmem.watching.following import Follower, Parting
from trainmem.watching.moments import ROW_INDICES
from trainmem.watching.overlap import Overlap

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "watch_alarms.py"
SUSPECT = ("other", "ramp")


def row(step, gap=0.0, rate=0.1, generator=None, rows=None):
    state = {"rng:noise": str(generator or step)}
    return Row(step, 1, [rate], state, {"loss": 1 + gap}, {ROW_INDICES: str(rows or step)})


def parting(change, *, has_suspect=True, **options):
    """Rounding has set the losses a little apart. `change` gives the rest of each resumed row."""
    overlap = Overlap([row(step) for step in range(1, 41)], is_precise=True, saved_after=0)
    first, *later = (row(step, **{"gap": 1e-7, **change(step)}) for step in range(1, 41))
    follower = Follower(overlap, first, [Doubt(*SUSPECT)] * has_suspect, [], **options)
    return next(filter(None, map(follower.see, later)), None)


def from_update_20(**change):
    return lambda step: change if step >= 20 else {}


@pytest.mark.parametrize("change", [{"gap": 0.01}, {"rate": 0.2}, {"generator": "other"}])
def test_a_fault_shows_through_the_noise(change):
    assert parting(from_update_20(**change)) == Parting(20, [SUSPECT])
    assert parting(from_update_20(**change), has_suspect=False) == Parting(20, [])


def test_rows_that_are_met_again_need_no_suspect():
    def goes_back(step):
        return {"rows": step - 19} if step >= 20 else {}

    assert parting(goes_back, has_suspect=False) == Parting(20, [("data", "a later batch")])
    assert parting(from_update_20(rows="new"), has_suspect=False) == Parting(20, [])


def test_a_gap_that_grows_or_comes_once_is_rounding():
    assert parting(lambda step: {"gap": 1e-7 * 1.5**step}) is None
    assert parting(lambda step: {"gap": 0.01} if step == 20 else {}) is None


def test_rounding_may_move_a_plateau():
    assert parting(from_update_20(rate=0.2), has_steady_rates=False) is None


def test_noisy_runs_in_bf16_raise_no_alarm_though_their_losses_part():
    alarms = runpy.run_path(str(BENCHMARK))["alarms"]
    counts = alarms(30, "bf16")
    assert counts["alarms"] == 0 and counts["apart_by_3_percent"] >= 5
    assert alarms(30, "bf16", overlap=10, fault_at=3)["alarms"] >= 10
