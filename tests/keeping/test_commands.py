"""The audit offers --keep and proves it, and the watch then resumes exactly."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import trainmem as tm
from trainmem.audit.outcome import Culprit
from trainmem.audit.result import AuditResult
from trainmem.state.decision import Evidence

SCRIPT = Path(__file__).with_name("train.py")


def lost(*culprits, tried=None):
    sure = [Culprit(c, path, True, "", "", "", "", keep=word) for c, path, word in culprits]
    evidence = [Evidence("no", "", tuple(sure))]
    return AuditResult("diverged", 4, [], 4, evidence=evidence, settings={"keep": tried})


def test_the_offer_covers_every_culprit_or_is_not_made():
    order, count = ("data", "loader", "data"), ("other", "ema.updates", "ema.updates")
    assert lost(count, order, ("rng", "random", "rng")).keep == "rng,data,ema.updates"
    assert lost(count, tried="data").keep == "data,ema.updates"
    assert lost(order, tried="data").keep is None
    assert lost(order, ("optimizer", "opt", "")).keep is None


@pytest.mark.parametrize("word", ["weights", "rng, Optimizer"])
def test_weights_and_moments_are_refused_with_their_cure(word):
    with pytest.raises(tm.InputError, match="load_state_dict"):
        tm.watch("unused", keep=word)


@pytest.mark.slow
def test_from_the_audits_advice_to_an_exact_job(tmp_path):
    train = [sys.executable, SCRIPT, "{dir}", "plain"]
    result = tm.audit_resume(train, train, steps=12)
    assert result.to_dict()["keep"] == "rng,data,seen" and "Add --keep rng,data,seen" in str(result)
    assert tm.audit_resume(train, train, keep=result.keep).passed

    def last_line(folder, *flags, watched=True):
        watch = [sys.executable, "-m", "trainmem", "watch", "--strict", "--keep", result.keep]
        watch += ["--record", tmp_path / "record", "--"]
        command = [*(watch if watched else []), sys.executable, SCRIPT, tmp_path / folder, "plain"]
        return subprocess.check_output([*command, *flags], text=True)

    assert last_line("job", "stop") == ""
    assert last_line("job") == last_line("uninterrupted", watched=False) != ""
    report = [sys.executable, "-m", "trainmem", "report", tmp_path / "record", "--json"]
    (resume,) = json.loads(subprocess.run(report, capture_output=True).stdout)["resumes"]
    assert resume["restored"] == "yes"


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["accelerate", "lightning", "trainer"])
def test_under_a_framework(framework):
    train = [sys.executable, SCRIPT, "{dir}", framework]
    result = tm.audit_resume(train, train, keep="rng,data", repair=False)
    assert result.passed and "--keep has put back" in str(result), str(result)


@pytest.mark.slow
def test_draws_after_a_save_get_no_yes_from_either_command(tmp_path):
    train = [sys.executable, SCRIPT, "{dir}", "plain", "evaluates"]
    result = tm.audit_resume(train, train, keep="rng,data,seen", repair=False)
    assert (result.restored, result.passed) == ("unknown", False) and "Evaluate first" in str(
        result
    )
    watch = [sys.executable, "-m", "trainmem", "watch", "--keep", "rng,data,seen"]
    watch += ["--record", tmp_path / "record", "--", sys.executable, SCRIPT, tmp_path, *train[3:]]
    subprocess.run([*watch, "stop"], check=True)
    assert "draws from after its save" in subprocess.run(watch, capture_output=True).stderr.decode()
