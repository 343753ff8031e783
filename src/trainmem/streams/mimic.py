"""The Markov mimic of a log: the chain fitted to the next state, given the last k."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special

from trainmem.errors import InputError
from trainmem.streams.chain import Chain, normalised
from trainmem.streams.sequences import Sequences

MAX_HISTORIES = 2000
END = "(end)"
BLOCKS = 40


@dataclass(frozen=True)
class StreamMimic:
    """Next-state counts for each history, and the chain that they define on histories."""

    order: int
    counts: np.ndarray
    next_labels: list[str]
    low: np.ndarray
    high: np.ndarray
    chain: Chain

    def frame(self) -> pd.DataFrame:
        """One row for each transition seen, with its 95% interval."""
        seen = np.nonzero(self.counts)
        return pd.DataFrame(
            {
                "from": self.chain.names(seen[0]),
                "to": [self.next_labels[index] for index in seen[1]],
                "count": self.counts[seen],
                "probability": normalised(self.counts)[seen],
                "low": self.low[seen],
                "high": self.high[seen],
            }
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.chain.to_dict(),
            "next_states": self.next_labels,
            "counts": self.counts.tolist(),
            "low": self.low.tolist(),
            "high": self.high.tolist(),
        }


def transition_counts(log: Sequences) -> np.ndarray:
    """First-order counts: a row for each state, or for each state and action."""
    counts = np.zeros((log.unit_count, len(log.labels)), dtype=np.int64)
    words, occurrences = log.word_counts(1)
    counts.flat[words] = occurrences
    return counts


def fit_mimic(log: Sequences, order: int = 1, blocks: np.ndarray | None = None) -> StreamMimic:
    """`blocks` assigns rows to nearly independent stretches, when steps are not independent."""
    log = log.without_actions()
    size, labels = len(log.labels), list(log.labels)
    histories = _histories(log, order)
    words, occurrences = log.word_counts(order)
    cells = np.searchsorted(histories, words // size), words % size
    counts = np.zeros((len(histories), size), dtype=np.int64)
    counts[cells] = occurrences
    inflation = np.ones(counts.shape)
    if blocks is not None and len(words):
        inflation[cells] = _inflation(log, order, words, blocks)

    links = np.zeros((len(histories),) * 2)
    links[cells[0], np.searchsorted(histories, words % size**order)] = occurrences
    names = [" → ".join(labels[h // size**k % size] for k in range(order)[::-1]) for h in histories]
    terminal = np.zeros(len(histories), dtype=bool)
    if order == 1 and log.endings is not None:
        terminal = (log.endings > 0) & (counts.sum(axis=1) == 0)
        links[terminal, terminal] = 1
        if (leaving := np.where(terminal, 0, log.endings)).any():
            links, counts = np.pad(links, (0, 1)), np.pad(counts, (0, 1))
            inflation = np.pad(inflation, (0, 1))
            links[:-1, -1] = counts[:-1, -1] = leaving
            links[-1, -1], terminal = 1, np.append(terminal, True)
            names = labels = [*labels, END]
    low, high = _wilson(counts, np.maximum(inflation, 1))
    if terminal.any():
        low[terminal] = high[terminal] = links[terminal]
    return StreamMimic(order, counts, labels, low, high, Chain(normalised(links, np.nan), names))


def _histories(log: Sequences, order: int) -> np.ndarray:
    fits = len(log.labels) ** (order + 1) < 2**62
    histories = log.word_counts(order - 1)[0] if fits else np.empty(0)
    if not fits or len(histories) > MAX_HISTORIES:
        raise InputError(
            f"A mimic of order {order} needs more than the limit of {MAX_HISTORIES:,} histories; "
            "lower --order, or merge states."
        )
    if not len(histories):
        raise InputError(f"No run has {order} rows in a row; lower --order.")
    return histories


def _wilson(counts: np.ndarray, inflation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    share = normalised(counts, np.nan)
    pull = special.ndtri(0.975) ** 2 * inflation / np.maximum(counts.sum(axis=1)[:, None], 1)
    centre = (share + pull / 2) / (1 + pull)
    half = np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return np.where(share == 0, 0, centre - half), np.where(share == 1, 1, centre + half)


def block_counts(
    log: Sequences, history: int, words: np.ndarray, blocks: np.ndarray
) -> sparse.csr_array:
    """How often each of the sorted `words` (columns) occurs in each block of rows."""
    shape = int(blocks.max()) + 1, len(words)
    total = sparse.csr_array(shape)
    for rows, block_words, whole in log.words(history):
        cells = blocks[rows][whole], np.searchsorted(words, block_words[whole])
        total += sparse.csr_array((np.ones(len(cells[0])), cells), shape=shape)
    return total


def by_history(words: np.ndarray, states: int) -> tuple[np.ndarray, sparse.csr_array]:
    """Each word's history, numbered from 0, and the matrix that sums words by history."""
    history = np.unique(words // states, return_inverse=True)[1]
    return history, sparse.csr_array((np.ones(len(words)), (np.arange(len(words)), history)))


def _inflation(log: Sequences, order: int, words: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """How much more each probability varies between blocks than independent steps would."""
    counts = block_counts(log, order, words, blocks)
    history, summing = by_history(words, len(log.labels))
    visits = counts @ summing
    total = visits.sum(axis=0)[history]
    share = counts.sum(axis=0) / total
    mixed = counts.tocoo()
    cross = np.bincount(mixed.col, mixed.data * visits[mixed.row, history[mixed.col]], len(words))
    squared_visits = (visits**2).sum(axis=0)[history]
    scatter = (counts**2).sum(axis=0) - 2 * share * cross + share**2 * squared_visits
    df = np.maximum(total**2 / squared_visits - 1, 1)  # blocks that count, less one
    widening = (special.stdtrit(df, 0.975) / special.ndtri(0.975)) ** 2 * (df + 1) / df
    return widening * scatter / np.maximum(total * share * (1 - share), 1e-12)
