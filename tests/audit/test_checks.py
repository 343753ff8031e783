"""Each check's evidence, from plain data."""

import pytest
from audit.plain import culprit, run, suspect

from trainmem.audit import checks
from trainmem.audit.crash import check_kills, outcome_of
from trainmem.audit.judging.divergence import BitForBit
from trainmem.audit.judging.layout import missing_state
from trainmem.audit.outcome import CrashPoint
from trainmem.audit.proving.latent import Schedules, check_latent, settled
from trainmem.audit.wording.advice import Circumstances
from trainmem.audit.wrong_save import check_wrong_save, passed_over
from trainmem.launch.commands import Command
from trainmem.launch.events import Drew, Forecast, Read, Saved, Settled, Whole
from trainmem.launch.protocol import decoded
from trainmem.launch.suspect import BATCH_ORDER
from trainmem.observe.places import Reach
from trainmem.state.carriers import Key
from trainmem.state.decision import decide
from trainmem.state.divergence import average_name
from trainmem.state.fingerprint import Entry

TRAINS = Reach("training", "train.py:9")
AROUND = Circumstances()


def answers(evidence):
    return [check.restored for check in evidence]


@pytest.mark.parametrize(("weights", "expected"), [("abc", ["yes"]), ("abX", []), ("ab", [])])
def test_only_equal_bits_in_as_many_updates_are_a_yes(weights, expected):
    first = BitForBit(run()).divergence(run(weights=weights, rates="1" * len(weights)))
    assert answers(checks.bit_for_bit(len(weights), first)) == expected


def test_no_compared_update_is_no_evidence():
    assert decide(checks.bit_for_bit(0, None)).restored == "unknown"


def test_other_bits_are_a_loss_only_if_training_repeats_or_the_load_shows_it():
    assert answers(checks.without_proof(True, "an obstacle")) == ["no"]
    assert decide(checks.without_proof(False, "an obstacle")).reason == "an obstacle"
    assert answers(checks.from_two_runs([culprit("rng"), culprit("optimizer")], "")) == ["no"]
    assert answers(checks.from_two_runs([culprit("rng"), culprit("gradients")], "")) == ["unknown"]


def test_agreement_is_in_doubt_if_nothing_moves_or_other_files_are_written():
    assert checks.doubts(run(), run(), run()) == []
    still = run(weights="aaa")
    assert "No weight" in decide(checks.doubts(still, still, None)).reason
    saves = run(Saved(11, ["best.pt"]))
    assert "only the resumed run writes best.pt" in checks.doubts(run(), saves, run())[0].reason
    assert checks.doubts(saves, run(), run()) == []  # two training runs do not agree on it either


@pytest.mark.parametrize(
    ("differing", "expected"),
    [
        (suspect("optimizer"), "no"),
        (suspect("wiring", link="tie"), "no"),
        (suspect("schedule", in_scheduler=True), "no"),
        (suspect("schedule", in_scheduler=True, standing="harmless"), "unknown"),
        (suspect("schedule"), "unknown"),
        (suspect("rng"), "unknown"),
        (suspect(None), "unknown"),
    ],
)
def test_the_load_alone_shows_only_some_losses_and_never_a_yes(differing, expected):
    assert answers(checks.at_the_load(run(suspects=[differing]), AROUND)) == [expected]


def latent(differing, before=(), after=(), repaired=None):
    reference, resumed = run(*before), run(*after, suspects=differing)
    by_standing = settled(reference, resumed, Schedules(reference, resumed), repaired)
    return check_latent(by_standing, resumed, AROUND)


@pytest.mark.parametrize(
    ("differing", "expected"),
    [
        (suspect(None), []),
        (suspect(None, reach=TRAINS), ["unknown"]),
        (suspect(None, reach=Reach("unknown", None)), ["unknown"]),
        (suspect(None, reach=Reach("save", None), form="number"), ["no"]),
        (suspect(None, reach=Reach("save", None), form="count"), ["unknown"]),
        (suspect(None, reach=Reach("schedule", None)), ["no"]),
        (suspect("rng"), []),
        (suspect("rng", reach=TRAINS), ["no"]),
        (suspect("buffers"), ["no"]),
        (suspect("buffers", standing="harmless"), []),
        (suspect("average", overwritten=True), []),
        (suspect("scaler"), ["no"]),
        (suspect("optimizer", parts=[""]), ["no"]),
        (suspect("wiring", link="tie"), ["no"]),
        (suspect("wiring", link="order"), []),
        (suspect("gradients"), []),
    ],
)
def test_what_has_not_acted_yet(differing, expected):
    evidence = latent([differing])
    assert answers(evidence) == expected
    assert all(c.latent and not c.confirmed for check in evidence for c in check.culprits)


def test_the_updates_and_the_forecast_settle_what_the_comparison_cannot():
    assert latent([suspect("rng", reach=TRAINS)], after=[Drew(["it"])]) == []
    alike = [Settled({"it:": "equal"})]
    assert latent([suspect("optimizer", parts=[""])], alike, alike) == []
    decay = [Forecast("it", "10", "rates", varies=True)]
    scheduler = [suspect("schedule", parts=[""])]
    assert latent(scheduler, decay, [Forecast("it", "0", "rates", varies=True)]) == []
    (parting,) = latent([], decay, [Forecast("it", "10", "other rates", varies=True)])
    assert (parting.restored, parting.culprits[0].carrier) == ("no", "schedule")


def test_what_chose_the_fed_batches_is_no_second_cause():
    differing = [suspect(None, "cursor", reach=TRAINS), suspect("scaler", "scaler")]
    (evidence,) = latent(differing, repaired=[BATCH_ORDER])
    assert [culprit.path for culprit in evidence.culprits] == ["scaler"]


@pytest.mark.parametrize(
    ("read", "command", "is_wrong"),
    [("s-6.pt", "go", True), ("s-12.pt", "go", False), ("s-6.pt", "go {dir}/s-6.pt", False)],
)
def test_an_older_save_is_wrong_unless_it_was_asked_for(read, command, is_wrong):
    resume = Command.parse("resume", command)
    wrong = passed_over(Saved(12, ["s-12.pt"]), {"s-6.pt"}, resume, run(Read(read)))
    assert bool(wrong) == is_wrong
    assert not wrong or answers(check_wrong_save(wrong, 0)) == ["no"]


@pytest.mark.parametrize(
    ("newest", "is_wrong"),
    [("last-v1.pt", True), ("last (2).pt", True), ("last-best.pt", False), ("best-v1.pt", False)],
)
def test_a_file_is_stale_once_the_saves_go_to_a_version_of_it(newest, is_wrong):
    resume = Command.parse("resume", "go {dir}/last.pt")
    wrong = passed_over(Saved(12, [newest]), {"last.pt"}, resume, run(Read("last.pt")))
    assert bool(wrong) == is_wrong


def entries(spread="replicated", **checksums):
    keys = {name: Key(name.partition("_")[0], "it", name) for name in checksums}
    return [Entry(keys[name], "state", spread, True, str(n)) for name, n in checksums.items()]


def on_ranks(*ranks, totals=None):
    """Through JSON, as they travel. With `totals` the shards are flat."""
    events = []
    for rank, rows in enumerate(ranks):
        in_any_order = totals[rank] if totals else [int(row.checksum) for row in rows]
        whole = Whole(rows, in_any_order, {}, False, bool(totals), False)
        events.append((rank, decoded(whole.encoded())))
    return run(*events, ranks=len(ranks))


WHOLE = entries(weights=7, optimizer=5)
HALVES = [entries("shard", weights=3, optimizer=1), entries("shard", weights=4, optimizer=4)]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (on_ranks(WHOLE), on_ranks(*HALVES), []),
        (on_ranks(*HALVES), on_ranks(WHOLE, WHOLE, WHOLE), []),
        (on_ranks(*HALVES), on_ranks(HALVES[0], HALVES[0]), ["weights 0 1", "optimizer 0 1"]),
        (on_ranks(WHOLE), on_ranks(WHOLE, entries(weights=7, optimizer=0)), ["optimizer 1"]),
        (on_ranks(WHOLE), on_ranks(WHOLE, entries(weights=7)), ["optimizer 1"]),
        (on_ranks(WHOLE), on_ranks(entries(weights_renamed=7, optimizer=5)), []),
        (on_ranks(entries(buffers=1), entries(buffers=2)), on_ranks(entries(buffers=2)), []),
        (
            on_ranks(entries(optimizer_a=1, optimizer_b=2)),
            on_ranks(entries(optimizer_a=1), entries(optimizer_b=2)),
            [],
        ),
        (on_ranks(WHOLE), on_ranks(*HALVES, totals=[[6, 2], [1, 3]]), []),
        (on_ranks(WHOLE), on_ranks(*HALVES, totals=[[6, 2], [1, 0]]), ["optimizer 0 1"]),
    ],
)
def test_a_resize_sums_the_shards_and_then_compares(before, after, expected):
    missing = missing_state(before, after)
    assert [" ".join([state.carrier, *map(str, state.ranks)]) for state in missing] == expected


def state(**checksums):
    return {0: {entry.key: entry for entry in entries(**checksums)}}


@pytest.mark.parametrize(
    ("resumed", "outcome"),
    [
        (None, "cannot start"),
        (state(weights=1, optimizer=1, rng=9), "old"),
        (state(weights=2, optimizer=2, rng=2), "new"),
        (state(weights=0, optimizer=0, rng=0), "old"),
        (state(weights=2, optimizer=1, rng=2), "mixed"),
        (state(weights=2, optimizer=2, rng=1), "mixed"),
        (state(weights=0, rng=0), "starts over"),
    ],
)
def test_a_resume_after_a_kill_is_compared_with_both_saves(resumed, outcome):
    old, new = (state(weights=n, optimizer=n, rng=n) for n in (1, 2))
    assert outcome_of(resumed, old, new) == outcome


@pytest.mark.parametrize(
    ("between", "states", "safe"), [("old", 1, "yes"), ("old", 2, "unknown"), ("mixed", 2, "no")]
)
def test_a_save_is_safe_only_if_every_state_was_tried(between, states, safe):
    points = [CrashPoint("train.py:9", outcome, "") for outcome in ("old", between, "new")]
    assert check_kills(points, 1, states).safe == safe


@pytest.mark.parametrize(
    ("right", "resumed", "standing"),
    [("xyz", "xyz", "harmless"), ("xyz", "0yz", "lost"), ("xxx", "xxx", "lost")],
)
def test_a_copy_that_each_update_fills_anew_is_scratch(right, resumed, standing):
    copy = suspect("average", "backup", is_variable=True, reach=Reach("training", "train.py:3"))
    runs = run(), run(suspects=[copy])
    for made, contents in zip(runs, (right, resumed), strict=True):
        for update, content in zip(made.updates, contents, strict=True):
            update.state[average_name("backup", 0)] = content
    assert len(settled(*runs, Schedules(*runs))[standing]) == 1
