"""Checkpoints as large projects write them. Each run rotates its folders, and ends in an export."""

import pytest
from audit.launchers import causes

LOST = {"optimizer.state": "optimizer"}


@pytest.mark.parametrize("writer", ["thread", "process", "dcp"])
def test_a_complete_checkpoint_is_exact(audit, writer):
    result = audit("project.py", writer, steps=5)
    assert (result.verdict, result.saved_after) == ("exact", 6)


def test_moments_that_the_distributed_load_is_not_asked_for(audit):
    result = audit("project.py", "dcp+lost")
    assert (causes(result), result.culprits[0].stage) == (LOST, "not loaded")


def test_a_writer_that_races_with_the_next_update(audit):
    result = audit("project.py", "thread+race")
    assert causes(result) == {"model": "weights", **LOST}
    assert all(c.stage == "saved wrong" and "Copy them first" in c.fix for c in result.culprits)


@pytest.mark.parametrize(("fault", "expected"), [("preempted", {}), ("preempted+lost", LOST)])
def test_a_save_on_a_signal(audit, fault, expected):
    result = audit("project.py", fault, signal="TERM", after=8)
    assert (result.saved_after, causes(result)) == (8, expected)
    assert result.verdict == ("diverged" if expected else "exact")


@pytest.mark.parametrize("writer", ["none", "dcp"])
def test_a_resume_that_takes_a_path(audit, writer):
    assert audit("project.py", writer, resume=["--resume", "{checkpoint}"]).verdict == "exact"
