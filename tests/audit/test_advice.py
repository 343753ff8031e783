"""The advice names the line at fault, claims only what it has seen, and works when followed."""

from dataclasses import replace
from textwrap import dedent

import fsspec
import pytest
import torch
from audit.launchers import SCRIPTS
from audit.plain import culprit, result, suspect

from trainmem.audit.inside.actions.probes import Probe
from trainmem.audit.proving.faults import Fault, merged
from trainmem.audit.wording.advice import Circumstances, culprit_of
from trainmem.launch.events import Loader
from trainmem.launch.process.store import Snapshot
from trainmem.launch.suspect import BATCH_ORDER, Lost
from trainmem.observe.frameworks import is_bookkeeping
from trainmem.observe.places import Location, Reach
from trainmem.state.carriers import Key
from trainmem.state.decision import Evidence

MID_EPOCH = Loader(in_mid_epoch=True, has_workers=False, keeps_workers=False, draws=False)
EPOCH_END = replace(MID_EPOCH, in_mid_epoch=False)
ORDER = replace(suspect("data"), name=BATCH_ORDER)
IMPORTS = """
import random, accelerate, numpy, torch
from torch.utils.data import DataLoader
SEED = 0
"""


def line_of(script, code):
    lines = (SCRIPTS / script).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if code in line]
    return f"{script}:{number}"


def test_work_that_the_resume_repeats_is_named(audit):
    fixes = {c.path: c.fix for c in audit("evaluates_first.py", "again").culprits}
    for path, code in [("torch.default_generator", "score ="), ("evaluations", "evaluations +=")]:
        assert f"{line_of('evaluates_first.py', code)}, which it runs again" in fixes[path]
    assert audit("evaluates_first.py", "cured").passed


def test_who_is_told_to_save_a_generator_learns_what_would_draw_from_it_again(audit):
    fixes = {c.path: c.fix for c in audit("evaluates_first.py", "unsaved").culprits}
    fix = fixes["torch.default_generator"]
    assert fix.startswith("Save") and line_of("evaluates_first.py", "score =") in fix


def test_a_draw_that_follows_the_save_is_named(audit):
    (cause,) = audit("evaluates_first.py", "cured+samples").culprits
    assert cause.stage == "saved wrong"
    assert f"{line_of('evaluates_first.py', 'sample =')}, after the save" in cause.fix


@pytest.mark.parametrize("fault", ["head+noise", "best"])
def test_the_line_that_overwrites_a_loaded_value_is_named(audit, fault):
    culprits = {c.path: c for c in audit("spoils.py", fault, steps=2).culprits}
    for name in fault.split("+"):
        spoilt = culprits.pop({"head": "model.1"}.get(name, name))
        assert spoilt.stage == "not loaded"
        assert f"{line_of('spoils.py', f'# {name}')}. Restore it after" in spoilt.fix
    assert not culprits


def test_the_same_rows_prepared_differently_are_no_lost_position(audit):
    audited = audit("spoils.py", "words", steps=2)
    (cause,) = audited.culprits
    assert (cause.path, cause.what) == ("words", "the same rows, prepared differently")
    assert "hash()" in cause.fix and "the data's position" not in str(audited)


@pytest.mark.parametrize(
    ("path", "value", "entries", "others", "is_held"),
    [
        ("step", 10, ["step"], [], True),
        ("self._count", 10, ["meter.count"], [], True),
        ("step", 10, ["step"], ["saved['step']"], True),
        ("local_iter_num", 10, ["iter_num"], ["iter_num"], False),
        ("local_step", 10, ["step"], [], False),
        ("step", 10, ["optimizer.state.0.step"], ["optimizer.weight.step"], False),
        ("step", 10, ["optimizer.state.0.step", "step"], ["optimizer.weight.step"], True),
        ("tokens_in_this_process", 123456789, ["tokens"], ["tokens"], False),
        ("best_loss", 0.123456789, ["loss"], [], False),
        ("centre", torch.arange(4.0), ["anything"], [], True),
    ],
)
def test_one_equal_number_is_no_proof_that_the_checkpoint_holds_it(
    path, value, entries, others, is_held
):
    probe = Probe(Key("other", path), value, 0)
    for entry in entries:
        probe.see(entry, value, {value: [path, *others]})
    assert probe.has_right == is_held


@pytest.mark.parametrize(("entry", "cause"), [("state", "another value"), ("weight", "absent")])
def test_a_generator_that_is_set_on_resume_need_not_be_in_the_checkpoint(entry, cause):
    right, resumed, state = (torch.Generator().manual_seed(n).get_state() for n in range(3))
    key = Key("rng", "torch.default_generator")
    probe = Probe(key, right, resumed)
    probe.see(entry, {"state": state, "weight": torch.ones(3)}[entry], {})
    assert probe.answer(Snapshot(None, {key: right}, {}, {}), True, is_loaded=True).cause == cause


@pytest.mark.parametrize(
    ("library", "loader", "is_stateful"),
    [
        (None, None, False),
        (None, EPOCH_END, False),
        (None, MID_EPOCH, True),
        ("lightning", EPOCH_END, False),
        ("lightning", MID_EPOCH, True),
    ],
)
def test_only_a_loader_in_mid_epoch_needs_a_stateful_one(library, loader, is_stateful):
    saved_at = Location("train.py:1", library and f"{library}/io.py:1")
    fix = culprit_of(ORDER, Circumstances(saved_at=saved_at, loader=loader)).fix
    assert ("StatefulDataLoader" in fix) == is_stateful and "If " not in fix


def test_what_culprits_share_is_printed_once():
    around = Circumstances(saved_at=Location("train.py:1", "lightning/io.py:7"), loader=EPOCH_END)
    lost = [suspect("rng", name, lost=Lost("absent")) for name in ("random", "numpy.random")]
    culprits = [culprit_of(generator, around, confirmed=True) for generator in lost]
    text = str(result(Evidence("no", culprits=culprits)))
    assert text.count("lightning/io.py:7") == text.count("\n    class Reseed(Callback):\n") == 1


def test_a_use_that_is_not_understood_can_be_accepted():
    doubt = suspect(None, "sampler.steps", parent="sampler", reach=Reach("unknown", "train.py:9"))
    advice = culprit_of(doubt, Circumstances(), latent=True)
    assert "train.py:9" in advice.outlook and advice.fix.endswith("--allow sampler.")


def test_a_frameworks_file_system_is_its_own_affair():
    assert is_bookkeeping([fsspec.filesystem("file")])


def test_no_list_is_long():
    paths = [f"wrapper.part{number}" for number in range(26)]
    latent = [replace(culprit("other", latent=True), path=path) for path in paths]
    assert str(result(Evidence("no", culprits=latent))).count("wrapper.part") < 10
    assert str(result(Evidence("yes"), without_effect=latent)).count("wrapper.part") < 10
    averages = [suspect("weights", path, lost=Lost("the average")) for path in paths]
    (fault,) = merged([Fault((s.name,), s, "weights", True) for s in averages], averages, [])
    assert fault.suspect.what.endswith("and 22 more")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "fault", "cure"),
    [
        ("with_lightning.py", "dropout+shuffle+augment", "seeded_loader"),
        ("with_lightning.py", "dropout+shuffle+augment+workers+last-batch", "seeded_loader"),
        ("with_lightning.py", "dropout+shuffle+augment+mid-epoch", "StatefulDataLoader"),
        ("with_trainer.py", "patience", "restore_callback_states_from_checkpoint"),
        ("with_accelerate.py", "mid-epoch+unseeded", "accelerator.skip_first_batches"),
        ("with_accelerate.py", "mid-epoch+augment", "seeded(loader, epoch)"),
    ],
)
def test_each_default_fault_has_a_cure_that_passes(audit, tmp_path, script, fault, cure):
    steps = 3 if fault == "patience" else None  # it would not act before this short run's end
    faulty = audit(script, fault, own_servers=True, steps=steps)
    assert not faulty.passed and all(cure in culprit.fix for culprit in faulty.culprits), faulty
    library = {"with_trainer.py": "transformers"}.get(script, script[5:-3])
    assert all(culprit.saved_in.startswith(library) for culprit in faulty.culprits)
    code = [line for line in faulty.culprits[0].fix.splitlines() if line.startswith(" ")]
    imports = IMPORTS + "from lightning import Callback\n" * (library == "lightning")
    (tmp_path / "cure.py").write_text(imports + dedent("\n".join(code)))
    cured = audit(script, f"{fault}+cured", own_servers=True)
    assert cured.restored == "yes" and (cured.passed or "unseeded" in fault), cured
