"""`tm.stream`: everything that a logged sequence says about its own memory."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainmem.errors import InputError, check_count
from trainmem.streams.components import components_of, group_runs
from trainmem.streams.drift import drift_test
from trainmem.streams.error_bars import MANY_RUNS, error_bars
from trainmem.streams.mimic import BLOCKS, fit_mimic
from trainmem.streams.order import (
    MAX_ORDER,
    estimate_order,
    order_test,
    order_tests,
    order_within_runs,
)
from trainmem.streams.result import StreamResult
from trainmem.streams.roles import Roles
from trainmem.streams.sequences import Sequences, sequences_from
from trainmem.streams.sharing import sharing_test
from trainmem.streams.tables import load_table

MAX_STATE_ACTIONS = 10_000


def stream(
    data: Any,
    *,
    column: str | Sequence[str] | None = None,
    group: str | None = None,
    time: str | None = None,
    action: str | None = None,
    done: str | None = None,
    value: str | None = None,
    bins: int | Sequence[float] | None = None,
    missing: str | Sequence[str] = (),
    order: int = 1,
    max_order: int = 4,
    seed: int = 0,
) -> StreamResult:
    """Find the memory in one logged sequence, or in many.

    `data` is a path (CSV, TSV, Parquet, JSON, JSON Lines, .xlsx, .npy), a data frame, a list of
    labels, a list of such lists, or an array of shape (steps,) or (runs, steps).

    Args:
        column: the column of states, or several that make one state.
        group: the column that tells runs apart.
        time: the column that orders the rows of a run.
        action: the action taken in each row's state. The tests then judge the environment alone.
        done: true on the last row of an episode that really ended.
        value: a numeric column whose mean gets an error bar.
        bins: cut numbers into this many bins of equal counts, or at these edges.
        missing: labels that mean "no value", besides an empty cell, None and NaN.
        order: the order of `result.mimic`. The first-order mimic is always fitted too.
        max_order: the highest order looked for.
        seed: for the Monte Carlo p-values.

    >>> stream(list("aab" * 100)).order
    2
    """
    for name, given, least in (("order", order, 1), ("max_order", max_order, 2)):
        check_count(name, given, least)
        if given > MAX_ORDER:
            raise InputError(f"{name} is {given} and the limit is {MAX_ORDER}; lower it.")
    check_count("seed", seed, 0)
    others = [None if name is None else str(name) for name in (group, time, action, done, value)]
    roles = Roles(_texts(column), *others)
    log = sequences_from(load_table(data, roles), bins, _texts(missing))
    if log.unit_count > MAX_STATE_ACTIONS:
        raise InputError(
            f"There are {log.unit_count:,} pairs of state and action and the limit is "
            f"{MAX_STATE_ACTIONS:,}; merge states or actions."
        )
    settings = {
        "data": os.fspath(data) if isinstance(data, str | os.PathLike) else type(data).__name__,
        **({"column": list(roles.state)} if roles.state else {}),
        **roles.others(),
        **({} if bins is None else {"bins": np.asarray(bins).tolist()}),
        "max_order": max_order,
        "seed": seed,
    }
    return _analyse(log, order, max_order, seed, settings)


def _texts(given: Any) -> tuple[str, ...]:
    if given is None:
        return ()
    return tuple(map(str, given)) if isinstance(given, list | tuple) else (str(given),)


def _analyse(
    log: Sequences, order: int, max_order: int, seed: int, settings: dict[str, Any]
) -> StreamResult:
    mimic = fit_mimic(log, order)  # first, since too high an order is refused
    for_order, for_runs, for_drift, for_policy = np.random.default_rng(seed).spawn(4)
    tests = order_tests(log, max_order, for_order)
    estimate = estimate_order(tests)
    several = len(log.run_names) > 1
    own_order = order_within_runs(log, max_order, for_runs) if several else estimate or 0
    sharing = sharing_test(log, own_order, for_runs) if several else None
    differ = sharing is not None and sharing.differ
    states_only = None if log.actions is None else order_test(log.without_actions(), 1, for_policy)

    memory = max(estimate or 0, 2 if states_only and states_only.raises_order else 0)
    if differ or memory > order:
        mimic = fit_mimic(log, order, _independent_blocks(log, differ))
    first = mimic
    if order > 1:
        first = fit_mimic(
            log, 1, _independent_blocks(log, differ) if differ or memory > 1 else None
        )

    grouping = group_runs(log, own_order, for_runs) if differ else None
    members = grouping.members if grouping else np.zeros(len(log.run_names), dtype=np.int64)
    no_groups = sharing is not None and sharing.clearly_differ and len(np.unique(members)) == 1
    components = [] if no_groups else components_of(log, members, first.chain)
    return StreamResult(
        log=log,
        first_order=first,
        mimic=mimic,
        order_tests=tests,
        order=estimate,
        order_within_runs=own_order if several else None,
        states_only_test=states_only,
        drift=drift_test(log, own_order, for_drift, differ),
        sharing=sharing,
        components=components,
        spread=bool(grouping and grouping.spread),
        error_bars=error_bars(log, first.chain, differ or len(components) > 1),
        settings=settings,
    )


def _independent_blocks(log: Sequences, runs_differ: bool) -> np.ndarray:
    if runs_differ or len(log.run_names) >= MANY_RUNS:
        return log.run_of_rows()
    return np.arange(len(log.states), dtype=np.int32) // -(-len(log.states) // BLOCKS)
