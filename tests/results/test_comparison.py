from functools import partial

import pytest
import toys
from scipy import stats

import trainmem as tm


def measured(optimizer=toys.momentum, probe=toys.PROBE, **options):
    options = {"seeds": 3, "repeats": 1, "conditions": "carry", **options}
    return tm.backflow(partial(toys.trained, optimizer=optimizer), toys.histories, probe, **options)


@pytest.mark.parametrize("seeds", [[0, 1, 2], [3, 4, 5, 6]])
def test_results_are_paired_where_their_seeds_allow(seeds, tmp_path):
    first, second = measured(), measured(toys.adamw, seeds=seeds)
    both = tm.compare({"first": first.save(tmp_path), "second": second})
    test = stats.ttest_rel if 0 in seeds else partial(stats.ttest_ind, equal_var=False)
    expected = test(*(toys.values(each, "delta") for each in (second, first))).confidence_interval()
    (row,) = both.contrasts.to_dict("records")
    assert (row["low"], row["high"]) == pytest.approx(tuple(expected))
    assert row["paired"] == (0 in seeds) == ("Not paired" not in str(both))
    assert "<img" in both.page().html()


def test_a_result_does_not_differ_from_itself_and_another_probe_is_named():
    same = tm.compare({"a": measured(), "b": measured()})
    assert "Do they differ from a? Not shown." in str(same) and "Caution" not in str(same)
    assert "b had another probe" in str(
        tm.compare({"a": measured(), "b": measured(probe=toys.PROBE[:1])})
    )


def test_mistakes():
    one = measured(seeds=1)
    other = tm.attribute(toys.trained(), toys.histories, toys.PROBE, repeats=1)
    for results, message in (
        ([one, one], "dict of two or more"),
        ({"a": one, "b": other}, "share their measurement"),
        ({"a": one, "b": measured(seeds=1, metrics="js")}, "share their metric"),
        ({"a": one, "b": one.frame}, "'b' is a DataFrame"),
    ):
        with pytest.raises(tm.InputError, match=message):
            tm.compare(results)
