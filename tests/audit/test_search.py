from itertools import combinations

import pytest

from trainmem.audit.proving.search import MOST_TRIALS, Search, TrialResult, names_of

NAMES = list("abcdefg")


def searched(works, candidates, width=1):
    def attempt(sets):
        return [TrialResult(works(set(names)), frozenset(names)) for names in sets]

    search = Search(attempt, lambda name: name.rpartition(".")[0], width)
    least = search.least(candidates)
    return least and list(names_of(least)), search


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_finds_exactly_the_faults_and_sees_each_left_out(count, width):
    for faults in map(set, combinations(NAMES, count)):
        least, search = searched(faults.issubset, [NAMES[:2], NAMES], width)
        assert all(search.is_needed((name,)) for name in faults)
        assert set(least) == faults
        assert search.tried[frozenset(faults)].agrees
        for rest in (faults - {name} for name in faults):
            assert not rest or not search.tried[frozenset(rest)].agrees


def test_a_harmful_repair_is_got_round():
    least, _ = searched(lambda names: "b" in names and "a" not in names, [NAMES, ["a"], ["b"]])
    assert least == ["b"]


def test_nothing_is_confirmed_if_nothing_works():
    assert searched(lambda names: False, [NAMES[:2], NAMES])[0] is None


WORLD = [f"world.{n}" for n in range(40)]


@pytest.mark.parametrize("needed", [WORLD[:1], WORLD[17:19], WORLD[-1:], WORLD])
def test_many_values_of_one_object_are_tried_as_a_group(needed):
    least, search = searched({"c", *needed}.issubset, [NAMES + WORLD])
    assert set(least) == {"c", *needed}
    assert search.is_needed(("c",)) and search.is_needed(tuple(needed))


def test_when_the_trials_run_out_only_what_was_left_out_is_proved():
    names = [f"value{n}" for n in range(60)]
    least, search = searched(set(names).issubset, [names])
    assert least == names and search.trials == MOST_TRIALS
    proved = [name for name in names if search.is_needed((name,))]
    assert 0 < len(proved) < 30
    assert all(frozenset(names) - {name} in search.tried for name in proved)
