"""What scripts print, and exports with a column for each run."""

import numpy as np
import pytest

import trainmem as tm

LOSS = np.round(3 - np.arange(60) / 50 + 0.01 * np.random.default_rng(0).normal(size=60), 4)
LOSS[40] = 9
STEPS = np.arange(1, 61) * 50
NOISE = "2026-03-01 10:00:00,123 - INFO - saving 2 files to out/ckpt-7\n"


def printed(folder, line, name="train.log", between=NOISE):
    lines = [line.format(*row) + "\n" for row in zip(STEPS, LOSS, strict=True)]
    (folder / name).write_text("".join([NOISE, *lines[:30], between, *lines[30:]]))
    return folder / name


@pytest.mark.parametrize(
    ("line", "between"),
    [
        ("iter {}: loss {}, time 20.45ms, mfu -100.00%", "step 9: train loss 7.5, val loss 7.6\n"),
        ("step {:4}/3000 | loss {} (+nanz)| lr 3.00e-04 | 80.5 ms | 500 tok/s", "val loss 7.5\n"),
        (" [2026-03-01 10:00:00] iteration {:7}/ 3000 | time (ms): 3.1 | lm loss: {:E} |", NOISE),
        (
            "[rank0]:2026-03-01 10:00:00,1 - INFO - \x1b[31mstep: {:2}  \x1b[32mloss: {}\x1b[39m",
            "INFO - validate step: 7  loss: 7.5\n",
        ),
        ("{{'loss': '{1}', 'grad_norm': 1.5, 'step': {0}}}", "{'eval_loss': 7.5, 'step': 7}\n"),
        (
            "INFO Step [{:,}/3,000] took 3 s Loss=tensor({}, grad_fn=<Mean>)",
            " 5%| | 5/60 [00:01]\r",
        ),
    ],
)
@pytest.mark.parametrize("name", ["train.log", "log.txt", "job.o1234"])
def test_names_and_numbers_are_read_whatever_lies_between(tmp_path, line, between, name):
    result = tm.stream(printed(tmp_path, line, name, between), column="loss")
    np.testing.assert_array_equal([*result.series.times, *result.series.runs], [STEPS, LOSS])
    assert [event.step for event in result.events] == [2050] and "--at" in str(result)


def test_a_name_is_asked_for_where_none_or_several_fit(tmp_path):
    with pytest.raises(tm.InputError, match="--column: s, trl"):
        tm.stream(path := printed(tmp_path, "s:{} trl:{}"))
    assert tm.stream(path, column="trl", time="s").events[0].step == 2050
    with pytest.raises(tm.InputError, match="any of gen loss, critic loss"):
        tm.stream(printed(tmp_path, "step {0}, gen loss {1}, critic loss {1}"), column="loss")


def test_lines_that_a_resume_printed_again_replace_the_earlier_ones(tmp_path):
    lost = "iter 1550: loss 7.5\niter 1600: loss 7.5\n"
    series = tm.stream(printed(tmp_path, "iter {}: loss {}", between=lost)).series
    np.testing.assert_array_equal(series.runs, [LOSS])
    assert series.left_out == {"without 'loss'": 1, "replaced by a resume": 2}


def test_a_printed_nan_is_a_divergence(tmp_path):
    path = printed(tmp_path, "iter {}: loss {}")
    path.write_bytes(path.read_bytes() + b"\xff\niter 3050: loss nan\niter 3100: loss nan\n")
    assert (tm.stream(path).events[-1].kind, tm.stream(path).events[-1].step) == (
        "divergence",
        3050,
    )


def test_a_table_may_be_named_log(tmp_path):
    rows = "".join(f"{step},{loss},0.1\n" for step, loss in zip(STEPS, LOSS, strict=True))
    (tmp_path / "training.log").write_text(f"step,loss,lr\n{rows}")
    assert tm.stream(tmp_path / "training.log").events[0].step == 2050


@pytest.mark.parametrize("options", [{}, {"column": "train/loss", "time": "Step"}])
def test_an_export_has_a_run_in_each_column(tmp_path, options):
    names = [f"{run} - train/loss{end}" for run in ("short", "a - b") for end in ("", "__MIN")]
    rows = [
        f"{step},{loss if step <= 1500 else ''},0,{loss},0"
        for step, loss in zip(STEPS, LOSS, strict=True)
    ]
    (tmp_path / "export.csv").write_text("\n".join([",".join(["Step", *names]), *rows]))
    result = tm.stream(tmp_path / "export.csv", **options)
    assert sorted(map(len, result.series.runs)) == [30, 60]
    assert result.findings[0].answer == "Yes, at step 2050 of run a - b."
