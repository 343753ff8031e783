"""Each letter is a batch. A capital one has the same rows, prepared in another way."""

import pytest

from trainmem.state.repeats import BatchMark, RowChange, row_change


def change(before, right, drawn, *, identified=False):
    def marks(letters, first):
        return {
            update: BatchMark(letter, letter.lower() if identified else "")
            for update, letter in enumerate(letters, first)
            if letter != "_"
        }

    return row_change(marks(before + right, 1), marks(drawn, len(before) + 1), len(before))


@pytest.mark.parametrize(
    ("before", "right", "drawn", "expected"),
    [
        ("abcd", "efg", "efg", RowChange("same", 3)),
        ("abcd", "efg", "abc", RowChange("other", 3, 3, 3, -4)),
        ("abcd", "efg", "def", RowChange("other", 3, 1, 1, -1)),
        ("abcd", "efgh", "fghi", RowChange("other", 4, 0, 1, 1)),
        ("abcdabc", "dab", "abc", RowChange("other", 3, 3, 1, -3)),  # a fixed order starts again
        ("ab__", "e__", "abc", RowChange("other", 1, 1, 1, -4)),  # only some were kept
        ("abcd", "efg", "xby", RowChange("other", 3, 1, 3)),
        ("abcd", "efg", "xyz", RowChange("unclear", 3)),
        ("abcd", "", "abc", None),
    ],
)
def test_by_content(before, right, drawn, expected):
    assert change(before, right, drawn) == expected


@pytest.mark.parametrize(
    ("drawn", "expected"),
    [
        ("EFG", RowChange("prepared differently", 3)),
        ("ABC", RowChange("other", 3, 3, 3, -4)),
        ("xyz", RowChange("other", 3, 0, 3)),
    ],
)
def test_identities_tell_other_rows_from_another_preparation(drawn, expected):
    assert change("abcd", "efg", drawn, identified=True) == expected


def test_labels_that_never_change_tell_nothing():
    assert change("aa", "aa", "AA", identified=True).rows == "unclear"


def test_the_sentence_has_the_whole_count_and_not_only_the_compared_batches():
    assert "repeats 6 batches" in change("abcdef", "gh", "ab").sentence()
    assert "skips 1 batch." in change("ab", "cde", "def").sentence()
