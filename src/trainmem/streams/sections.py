"""The evidence on a stream's page."""

from dataclasses import asdict

import numpy as np
import pandas as pd

from trainmem.report.page import Section
from trainmem.report.text import first_few
from trainmem.streams import plots
from trainmem.streams.chain import Chain
from trainmem.streams.findings import as_set
from trainmem.streams.statistics import Statistics

MOST_ROWS = 60


def sections(result: Statistics) -> list[Section]:
    candidates = [
        *_class_sections(result),
        _order_section(result),
        _runs_section(result),
        _error_section(result),
        _mimic_section(result),
    ]
    return [section for section in candidates if section]


def _class_sections(result: Statistics) -> list[Section]:
    chain = result.mimic.chain
    rows = [
        (index + 1, _distribution(chain, c.members, c.stationary), c.period, c.spectral_gap)
        for index, c in enumerate(chain.classes[:MOST_ROWS])
    ]
    graph = plots.transition_graph(chain, result.mimic.counts.sum(axis=1))
    sections = [
        Section(
            "Classes",
            "A closed class is never left. A small spectral gap means slow forgetting within it.",
            [
                (graph, "Wider arrows are likelier steps. A ring is a step that stays."),
                (plots.matrix_plot(chain), "Transition probabilities, with states by class."),
            ],
            pd.DataFrame(
                rows, columns=["class", "stationary distribution", "period", "spectral gap"]
            ),
        )
    ]
    if len(chain.transient) and len(chain.classes) > 1:
        starts, ends = chain.transient[:MOST_ROWS], range(min(len(chain.classes), 12))
        chances = {f"class {end + 1}": chain.absorption[starts, end] for end in ends}
        table = pd.DataFrame({"start": chain.names(starts), **chances})
        sections.append(Section("Absorption", "The chance of ending in each class.", table=table))
    if chain.nearly_closed:
        stays = [(as_set(chain.names(m), 12), stay) for m, stay in chain.nearly_closed[:MOST_ROWS]]
        text = "Sets that are left, but rarely. The escape time is the mean length of a visit."
        table = pd.DataFrame(stays, columns=["states", "escape time"])
        sections.append(Section("Nearly closed sets", text, table=table))
    return sections


def _distribution(chain: Chain, members: np.ndarray, distribution: np.ndarray) -> str:
    order = np.argsort(-distribution, kind="stable")[: np.count_nonzero(distribution)]
    return first_few([f"{chain.labels[members[i]]}: {distribution[i]:.3g}" for i in order], 8)


def _order_section(result: Statistics) -> Section:
    rows = [
        (f"{t.order} against {t.order + 1}", t.statistic, t.df, t.p, t.p_calibrated, t.enough_data)
        for t in result.order_tests
    ]
    names = ["order", "Pearson's X²", "df", "p (χ²)", "p (calibrated)", "enough data"]
    table = pd.DataFrame(rows, columns=names)
    table["enough data"] = table["enough data"].map({True: "yes", False: "no"})
    text = (
        "The χ² tail misleads on sparse tables, so the findings use the calibrated p-value, which "
        "compares the log with random ones that have the same transition counts."
    )
    figure = plots.drift_plot(result.drift.shares, result.log.labels)
    return Section("Order and drift", text, [(figure, "The states whose share moves most.")], table)


def _runs_section(result: Statistics) -> Section | None:
    log, chain = result.log, result.first_order.chain
    if len(log.run_names) < 2:
        return None
    firsts = np.cumsum(log.run_lengths) - log.run_lengths
    common = np.argsort(-np.bincount(log.states))[:20]
    shares = [np.add.reduceat(log.states == s, firsts, dtype=int) / log.run_lengths for s in common]
    widest = int(np.argmax(np.var(shares, axis=1)))
    by_name = pd.Series(shares[widest], index=log.run_names)
    parts = [by_name[part.groups].to_numpy() for part in result.components] or [shares[widest]]
    figure = plots.runs_plot(parts, log.labels[common[widest]])
    states = np.arange(len(chain.labels))
    rows = [
        (
            index + 1,
            len(part.groups),
            as_set(part.groups),
            _distribution(chain, states, part.stationary),
        )
        for index, part in enumerate(result.components[:MOST_ROWS])
    ]
    table = pd.DataFrame(rows, columns=["component", "runs", "groups", "stationary distribution"])
    caption = "The state whose share differs most between runs."
    return Section("Runs", figures=[(figure, caption)], table=table if rows else None)


def _error_section(result: Statistics) -> Section | None:
    if not result.error_bars:
        return None
    table = pd.DataFrame([asdict(bar) for bar in result.error_bars]).iloc[:, :7]
    table = table.rename(
        columns={"error_mimic": "by the mimic", "error_independent": "if independent"}
    )
    figure = plots.error_bar_plot(result.error_bars)
    text = (
        "Means with their 95% intervals and standard errors. An interval is left out where the log "
        "is too short for its memory."
    )
    return Section("Error bars", text, [(figure, "Standard errors of each mean.")], table)


def _mimic_section(result: Statistics) -> Section:
    table = result.mimic.frame()
    text = "Each transition seen, with a 95% interval for its probability."
    text += " The intervals assume no more memory than the tests found."
    if len(table) > MOST_ROWS:
        text += f" These are the {MOST_ROWS} commonest of {len(table):,}; the JSON holds them all."
        table = table.nlargest(MOST_ROWS, "count").sort_index()
    return Section(
        f"The fitted Markov chain (the mimic), of order {result.mimic.order}", text, table=table
    )
