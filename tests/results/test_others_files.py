"""Writing a result or a state replaces and deletes only what trainmem wrote."""

import pytest
import toys

import trainmem as tm


def measure(out, histories=toys.histories):
    return tm.backflow(toys.trained, histories, toys.PROBE, seeds=1, repeats=2, out=out)


@pytest.mark.parametrize("name", ["summary.csv", "report.html"])
def test_a_file_that_appears_during_a_run_is_kept(tmp_path, name):
    def histories(rng):
        if (tmp_path / "parts").exists():
            (tmp_path / name).write_text("mine")
        return toys.histories(rng)

    with pytest.raises(tm.InputError, match=name):
        tm.backflow(toys.trained, histories, toys.PROBE, seeds=2, repeats=2, out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_folder_named_parts_may_be_the_users(tmp_path):
    (tmp_path / "parts").mkdir()
    (journal := tmp_path / "parts/journal.json").write_text("{}")
    with pytest.raises(tm.InputError, match="not written by trainmem"):
        measure(tmp_path)
    assert journal.read_text() == "{}"
    journal.rename(data := tmp_path / "parts/train.parquet")
    assert len(measure(tmp_path).frame) and data.read_text() == "{}"


def test_a_page_is_not_written_over_the_users_own(tmp_path):
    (page := tmp_path / "report.html").write_text("mine")
    with pytest.raises(tm.InputError, match="not written by trainmem"):
        measure(None).report(tmp_path)
    assert page.read_text() == "mine"


def test_saving_a_state_deletes_no_copy_that_the_user_keeps(tmp_path):
    learner = toys.trained(0)
    for name in ("best", "1"):
        tm.save_state(tmp_path / "state", learner).rename(tmp_path / f"state.previous-{name}")
    tm.save_state(tmp_path / "state", learner)
    assert len(list(tmp_path.iterdir())) == 3
