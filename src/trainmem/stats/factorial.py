"""The terms of a factorial design whose response is a vector, and how well they predict it."""

from itertools import combinations, product

import numpy as np
from scipy.linalg import helmert

Term = tuple[int, ...]  # one slot, or two


def full_design(levels: int, slots: int) -> np.ndarray:
    return np.array(list(product(range(levels), repeat=slots)))


def term_count(levels: int, slots: int) -> int:
    """The coefficients of a model with all effects and pairwise interactions."""
    return 1 + slots * (levels - 1) + slots * (slots - 1) // 2 * (levels - 1) ** 2


def term_sizes(design: np.ndarray, responses: np.ndarray) -> dict[Term, float]:
    """The root mean square of each effect and interaction, by least squares.

    On a full design the columns are orthogonal, and these are the terms of the ANOVA table.
    """
    columns = _columns(design, pairwise=True)
    coefficients = np.linalg.pinv(_matrix(columns, len(design))) @ _compact(responses)
    ends = np.cumsum([1, *(block.shape[1] for block in columns.values())])
    return {
        term: float(np.linalg.norm(coefficients[start:stop]))
        for term, start, stop in zip(columns, ends, ends[1:], strict=False)
    }


def held_out_r2(design: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """For j = 1 … T, how well the last j slots predict a sequence that was left out.

    The best of three predictors counts: additive, pairwise, and the mean of the sequences that
    end alike. Where nothing varies there is nothing to predict, and R² is 1.
    """
    compact = _compact(responses)
    total = _left_out_error(np.ones((len(design), 1)), compact)
    scores = []
    for depth in range(1, design.shape[1] + 1):
        last = design[:, -depth:]
        fits = (_matrix(_columns(last, pairwise), len(last)) for pairwise in (False, True))
        error = min(*(_left_out_error(x, compact) for x in fits), _error_by_ending(last, compact))
        scores.append(1 - error / total if total else 1.0)
    return np.array(scores)


def _compact(responses: np.ndarray) -> np.ndarray:
    """Rows with the same distances between them, and no more columns than rows."""
    centred = responses - responses[0]
    if centred.shape[1] <= len(centred):
        return centred
    return np.asarray(np.linalg.qr(centred.T, mode="r")).T


def _columns(design: np.ndarray, pairwise: bool) -> dict[Term, np.ndarray]:
    levels = int(design.max()) + 1
    coding = helmert(levels).T * np.sqrt(levels)  # each column has mean 0 and mean square 1
    columns: dict[Term, np.ndarray] = {(i,): coding[slot] for i, slot in enumerate(design.T)}
    for i, j in combinations(range(design.shape[1]), 2) if pairwise else ():
        outer = columns[i,][:, :, None] * columns[j,][:, None, :]
        columns[i, j] = outer.reshape(len(design), -1)
    return columns


def _matrix(columns: dict[Term, np.ndarray], rows: int) -> np.ndarray:
    return np.hstack([np.ones((rows, 1)), *columns.values()])


def _left_out_error(matrix: np.ndarray, responses: np.ndarray) -> float:
    inverse = np.linalg.pinv(matrix)
    leverage = np.einsum("ij,ji->i", matrix, inverse)
    return _press(responses - matrix @ (inverse @ responses), leverage)


def _error_by_ending(last: np.ndarray, responses: np.ndarray) -> float:
    _, group, counts = np.unique(last, axis=0, return_inverse=True, return_counts=True)
    sums = np.zeros((len(counts), responses.shape[1]))
    np.add.at(sums, group, responses)
    return _press(responses - (sums / counts[:, None])[group], 1 / counts[group])


def _press(residuals: np.ndarray, leverage: np.ndarray) -> float:
    if leverage.max() > 1 - 1e-9:  # some row is fitted by itself alone
        return np.inf
    return float(((residuals / (1 - leverage[:, None])) ** 2).sum())
