"""The analyses across cells that the published study makes, and their figures."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trainmem.measure.backflow.result import BackflowResult
from trainmem.report.page import Section
from trainmem.report.plots import curve_plot, dot_plot
from trainmem.stats.intervals import t_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SETUP = ["data", "model", "optimizer", "stage"]
CELL = [*SETUP, "regime"]


def sections(
    described: Sequence[Mapping[str, Any]],
    cells: Mapping[str, BackflowResult],
    diagnostics: pd.DataFrame | None,
) -> list[Section]:
    table = seed_means(described, cells)
    parts = [_against_reset(table), _dose_response(table), _agreement(cells)]
    if diagnostics is not None:
        parts.append(_diagnostics(diagnostics, table))
    return [section for section in parts if section]


def seed_means(
    described: Sequence[Mapping[str, Any]], cells: Mapping[str, BackflowResult]
) -> pd.DataFrame:
    """A row for each cell and seed, with Δ by condition. Cells without a verdict are left out."""
    tables = []
    for about, (name, cell) in zip(described, cells.items(), strict=True):
        in_metric, regime = cell.frame[cell.frame["metric"] == cell.metric], about["regime"]
        means = in_metric.groupby(["seed", "condition"])["delta"].mean().unstack().reset_index()
        if not cell.unsound(in_metric):
            shown = {key: regime[key] for key in ("k", "momentum", "overlap", "b")}
            tables.append(means.assign(name=name, **about["key"], **shown))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def _against_reset(table: pd.DataFrame) -> Section | None:
    from trainmem.report.style import FAINT, panel

    if not {"carry", "reset"} <= set(table):
        return None
    means = table.groupby(["name", *CELL], sort=False)[["carry", "reset"]].mean().reset_index()
    flipped = means["carry"] * means["reset"] < 0
    with panel((4.8, 4.0)) as (figure, axes):
        axes.axhline(0, color=FAINT, linewidth=0.8)
        axes.axvline(0, color=FAINT, linewidth=0.8)
        axes.axline((0, 0), slope=1, color=FAINT, linestyle=":")
        groups = dict(
            iter(means.groupby("regime" if means["regime"].nunique() > 1 else "name", sort=False))
        )
        dots = [axes.scatter(rows["carry"], rows["reset"], s=28) for rows in groups.values()]
        axes.scatter(
            means["carry"][flipped],
            means["reset"][flipped],
            s=110,
            facecolors="none",
            edgecolors="black",
        )
        axes.set(title="Carry against reset", xlabel="Δ under carry", ylabel="Δ under reset")
        axes.locator_params(nbins=5)
        axes.margins(0.1)
        figure.legend(dots, list(groups), loc="outside lower center", ncols=3)
    text = (
        f"A reset changes the sign of the mean Δ in {flipped.sum()} of {len(means)} cells. The "
        "count is of estimates, so it includes means that cannot be told from 0."
    )
    caption = (
        "Each dot is one cell; a ring marks a change of sign. On the dotted line a reset changes "
        "nothing."
    )
    return Section("Sign flips", text, [(figure, caption)])


def dose_response(table: pd.DataFrame) -> tuple[pd.DataFrame, float] | None:
    """Δ on the momentum's reach (1 − μᵏ)/(1 − μ) and the overlap, fitted model by model."""
    if "carry" not in table:
        return None
    weak = table[
        (table["b"] == "weak")
        & table["momentum"].notna()
        & ~table["regime"].isin(["placebo", "no-momentum"])
    ]
    momentum = weak["momentum"].astype(float)
    weak = weak.assign(one=1.0, reach=(1 - momentum ** weak["k"]) / (1 - momentum)).dropna(
        subset="carry"
    )

    def fit(rows: pd.DataFrame) -> tuple[np.ndarray, int]:
        solution, _, rank, _ = np.linalg.lstsq(
            rows[["one", "reach", "overlap"]].to_numpy(float), rows["carry"]
        )
        return solution, int(rank)

    fits = [fit(rows) for _, rows in weak.groupby([*SETUP, "seed"])]
    if not (slopes := [solution[1:] for solution, rank in fits if rank == 3]):
        return None
    residuals = weak["carry"] - weak[["one", "reach", "overlap"]].to_numpy(float) @ fit(weak)[0]
    terms = dict(
        zip(("slope on (1 − μᵏ)/(1 − μ)", "slope on overlap"), np.array(slopes).T, strict=True)
    )
    wide = weak.pivot(index=[*SETUP, "seed"], columns="regime", values="carry")
    if {"resonant-strong", "resonant-mid"} <= set(wide):
        terms["resonant-strong − resonant-mid"] = (
            wide["resonant-strong"] - wide["resonant-mid"]
        ).dropna()
    rows = [
        {"term": name, **t_interval(v)._asdict(), "unit": "model", "n": len(v)}
        for name, v in terms.items()
    ]
    return pd.DataFrame(rows).drop(columns="reach"), float(
        1 - residuals.var() / weak["carry"].var()
    )


def _dose_response(table: pd.DataFrame) -> Section | None:
    if (fit := dose_response(table)) is None:
        return None
    text = (
        f"Δ under carry, in the regimes whose B is weak; R² over all models is {fit[1]:.3f}. "
        "Few regimes fix the three coefficients, and they differ in other ways too, so "
        "the slopes describe these regimes and do not isolate a cause."
    )
    return Section("Dose–response", text, table=fit[0])


def _agreement(cells: Mapping[str, BackflowResult]) -> Section | None:
    tables = [
        cell.summary.pivot(index="condition", columns="metric", values="mean")
        for cell in cells.values()
    ]
    means = pd.concat(tables).drop(index="transplant", errors="ignore").dropna()
    means = means[(means != 0).any(axis="columns")]
    if len(means) < 3 or means.shape[1] < 2:
        return None
    alike = (np.sign(means).nunique(axis="columns") == 1).sum()
    text = (
        f"The metrics agree on the sign in {alike} of the {len(means)} means of Δ that are not 0, "
        "transplant aside. Their rank correlations:"
    )
    return Section("Agreement between metrics", text, table=means.corr("spearman").reset_index())


def _diagnostics(diagnostics: pd.DataFrame, table: pd.DataFrame) -> Section:
    models = (
        diagnostics.groupby([*CELL, "seed", "diagnostic", "point"], sort=False)["value"]
        .mean()
        .reset_index()
    )
    by_diagnostic = dict(iter(models.groupby("diagnostic")))
    commutators = by_diagnostic["noncommutativity"].assign(k=lambda rows: rows["point"].astype(int))
    curves = pd.DataFrame(
        {"regime": regime, "k": k, **t_interval(rows["value"].dropna())._asdict()}
        for (regime, k), rows in commutators.groupby(["regime", "k"], sort=False)
    )
    labels = ("Non-commutativity", "steps in each phase", "tv between AB and BA")
    figures = [
        (
            curve_plot(curves, "k", "regime", labels),
            "Bands are 95% intervals over the trained models.",
        )
    ]
    for name, title, axis, caption in (
        (
            "alignment",
            "Alignment",
            "cosine",
            "B's first gradient against the momentum that A left.",
        ),
        (
            "cka",
            "Similarity of features",
            "CKA after B − CKA before",
            "Right of zero, B made the last layer's inputs more alike.",
        ),
    ):
        values = {
            r: rows["value"].to_numpy()
            for r, rows in by_diagnostic[name].dropna().groupby("regime", sort=False)
        }
        if values:
            lines = {regime: (v, t_interval(v)) for regime, v in values.items()}
            figures.append(
                (dot_plot(lines, title, axis), f"{caption} Each dot is one trained model.")
            )
    caption = (
        "The first model of each regime, in the principal plane of its four sets of predictions. "
        "Solid: A to AB. Dashed: A′ to A′B."
    )
    figures.append((_trajectories(diagnostics), caption))
    text = (
        "The correlations are over cells, which share their base models, so they come with no test."
    )
    return Section(
        "Diagnostics", text, figures, _correlations(by_diagnostic["alignment"], commutators, table)
    )


def _correlations(
    alignment: pd.DataFrame, commutators: pd.DataFrame, table: pd.DataFrame
) -> pd.DataFrame | None:
    if "carry" not in table:
        return None
    slopes = commutators.groupby(CELL)[["k", "value"]].apply(
        lambda r: r["k"].cov(r["value"]) / r["k"].var()
    )
    measures = {
        "alignment": alignment.groupby(CELL)["value"].mean(),
        "non-commutativity slope": slopes,
    }
    rows = []
    for name, values in measures.items():
        pairs = pd.concat([table.groupby(CELL)["carry"].mean(), values], axis="columns").dropna()
        correlation = pairs.corr().iloc[0, 1] if len(pairs) > 2 else np.nan
        rows.append({"Δ under carry with": name, "correlation": correlation, "cells": len(pairs)})
    return pd.DataFrame(rows)


def _trajectories(diagnostics: pd.DataFrame) -> "Figure":
    from trainmem.report.style import COLOURS, panel

    with panel() as (figure, axes):
        lines = {}
        for index, (regime, rows) in enumerate(diagnostics.groupby("regime", sort=False)):
            x, y = (
                rows.loc[rows["diagnostic"] == axis, "value"].to_numpy()[:4]
                for axis in ("pc1", "pc2")
            )
            colour = COLOURS[index % len(COLOURS)]
            (lines[regime],) = axes.plot(
                x[:2], y[:2], "-o", markevery=[1], color=colour, markersize=4
            )
            axes.plot(x[2:], y[2:], "--o", markevery=[1], color=colour, markersize=4)
        axes.set(
            title="Trajectories (a dot marks the end)",
            xlabel="first component",
            ylabel="second component",
        )
        axes.locator_params(nbins=5)
        figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=3)
    return figure
