from itertools import combinations

import pytest

from trainmem.audit.search import Outcome, Search

NAMES = list("abcdefg")


def searched(works, candidates):
    search = Search(lambda names: Outcome(works(set(names)), frozenset(names)))
    return search.least(candidates), search


@pytest.mark.parametrize("count", [1, 2, 3])
def test_finds_exactly_the_faults_and_sees_each_left_out(count):
    for faults in map(set, combinations(NAMES, count)):
        least, search = searched(faults.issubset, [NAMES[:2], NAMES])
        assert set(least) == faults
        assert search.tried[frozenset(faults)].agrees
        for rest in (faults - {name} for name in faults):
            assert not rest or not search.tried[frozenset(rest)].agrees


def test_a_harmful_repair_is_got_round():
    least, _ = searched(lambda names: "b" in names and "a" not in names, [NAMES, ["a"], ["b"]])
    assert least == ["b"]


def test_nothing_is_confirmed_if_nothing_works():
    assert searched(lambda names: False, [NAMES[:2], NAMES])[0] is None
