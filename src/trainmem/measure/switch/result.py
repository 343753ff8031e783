"""The result of `switch`: paired loss curves, and a choice only where the intervals support one."""

from dataclasses import replace
from functools import cached_property
from itertools import permutations
from math import nan
from typing import Any

import pandas as pd

from trainmem.measure.results.result import ComparedRows, Result
from trainmem.report.page import Finding, Section, limits_finding
from trainmem.report.plots import curve_plot, dot_plot
from trainmem.report.text import sentences
from trainmem.stats.excess import PARTS, Excess, default_margin
from trainmem.stats.intervals import NO_VERDICT

PROBE_PARTS = [f"loss_part_{index}" for index in range(PARTS)]  # the loss on parts of the probe
_QUESTION = "What should happen at the switch?"


class SwitchResult(Result):
    measurement, value, title = "switch", "loss", "Phase switch"
    phase = "the new phase"

    @property
    def metric(self) -> str:
        return "loss"

    @cached_property
    def _paired(self) -> pd.DataFrame:
        """The table, with each loss's difference from the first choice's on the same batches."""
        frame = self.frame
        keys = ["seed", "repeat", "task", "step"]
        first = frame.loc[frame["choice"] == frame["choice"].iloc[0], [*keys, "loss"]]
        return frame.assign(difference=frame["loss"] - frame[keys].merge(first, how="left")["loss"])

    @cached_property
    def _final(self) -> dict[tuple[str, str], pd.DataFrame]:
        last = self._paired.groupby(["seed", "repeat"])["step"].transform("max")
        ends = self._paired[self._paired["step"] == last]
        return dict(iter(ends.groupby(["task", "choice"], sort=False)))

    @cached_property
    def curves(self) -> pd.DataFrame:
        return self.summarised(self.frame, ["task", "choice", "step"], "loss")

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The held-out loss at the end of the phase."""
        table = self.summarised(pd.concat(self._final.values()), ["task", "choice"], "loss")
        return table.assign(
            failed=[int(rows["loss"].isna().sum()) for rows in self._final.values()]
        )

    def margin(self, metric: str = "loss") -> float:
        """The difference in final loss that matters."""
        if given := super().margin(metric):
            return given
        rows = next(iter(self._final.values())).dropna(subset="loss")
        models = rows["loss"].groupby(rows["seed"].map(self._models).to_numpy())
        return (
            default_margin([of_model.to_numpy()[:, None] for _, of_model in models])
            if len(rows)
            else nan
        )

    @cached_property
    def _excesses(self) -> dict[tuple[str, str, str], Excess]:
        """By task, choice and the choice that it is set against."""
        excesses = {}
        for x, y in permutations(self._final, 2):
            if x[0] == y[0]:
                rows = self._final[x].merge(self._final[y], on=["seed", "repeat"])
                units = self.units(rows.assign(gap=rows["loss_x"] - rows["loss_y"]), "gap")
                losses, other = (
                    rows.reindex(columns=[f"{p}_{s}" for p in PROBE_PARTS]) for s in "xy"
                )
                parts = (losses - other.to_numpy()).mean().dropna().to_numpy()
                excesses[x[0], x[1], y[1]] = Excess(units[:, None], parts[:, None])
        # Bonferroni, over the unordered pairs.
        return {
            key: replace(excess, level=1 - 0.05 / (len(excesses) / 2))
            for key, excess in excesses.items()
        }

    @cached_property
    def contrasts(self) -> pd.DataFrame:
        """Paired differences in final loss. The intervals hold together (Bonferroni, 95%).

        They include the probe's sampling error, since a choice is made for unseen rows.
        """
        table = []
        for (task, choice, against), excess in self._excesses.items():
            (mean,), (low,), (high,) = excess.mean, *excess.interval()
            row = {"task": task, "choice": choice, "against": against}
            row |= {"mean": mean, "low": low, "high": high, "unit": self.unit}
            effect = excess.effect(self.margin(), self.noise_floor.get("loss", 0))
            table.append({**row, "n": len(excess.units), "effect": effect})
        return pd.DataFrame(table)

    def compared(self) -> ComparedRows:
        return ComparedRows(self.frame, ["task", "choice"], "loss", "held-out loss", "step")

    @property
    def recommendation(self) -> str:
        """A choice, "no practical difference", "trade-off", "cannot tell" or "no verdict"."""
        return self._decision[0]

    @cached_property
    def _failed(self) -> set[str]:
        return set(self.summary.loc[self.summary["failed"] > 0, "choice"])

    @cached_property
    def _decision(self) -> tuple[str, list[str], list[str]]:
        """The answer, the choices that remain, and those that are ruled out."""
        choices = list(self.frame["choice"].unique())
        sound = [choice for choice in choices if choice not in self._failed]
        if not sound or self.unsound(self.frame[self.frame["choice"].isin(sound)]):
            return NO_VERDICT, [], []
        table = self.contrasts[
            self.contrasts["choice"].isin(sound) & self.contrasts["against"].isin(sound)
        ]
        effects = {key: set(rows["effect"]) for key, rows in table.groupby(["choice", "against"])}
        beats = {(y, x) for (x, y), kinds in effects.items() if "harmful" in kinds}
        no_worse = {key for key, kinds in effects.items() if kinds == {"harmless"}}
        running = [y for y in sound if not any((x, y) in beats & no_worse for x in sound)]
        out = [choice for choice in choices if choice not in running]
        best = [x for x in running if all((x, y) in no_worse for y in sound if y != x)]
        if best == choices:
            return "no practical difference", running, out
        if best and out and self.contrasts["low"].notna().any():
            return best[0], best, out
        if any((y, x) in beats and {x, y} <= set(running) for x, y in beats):
            return "trade-off", running, out
        return "cannot tell", running, out

    def brief(self) -> pd.DataFrame:
        table = self.summary.rename(columns={"mean": "loss"})
        return table if table["failed"].any() else table.drop(columns="failed")

    def to_dict(self) -> dict[str, Any]:
        contrasts = self.contrasts.to_dict("records")
        return {**super().to_dict(), "recommendation": self.recommendation, "contrasts": contrasts}

    def findings(self) -> list[Finding]:
        unmeasured = "" if "old" in set(self.frame["task"]) else "The old task was not measured. "
        probe = (
            self._only_these_rows() or "The decision also allows for the probe's sampling error."
        )
        limits = (
            f"{unmeasured}The comparison is of held-out loss after {self.frame['step'].max()} "
            f"steps at this learning rate; a longer phase may end otherwise. {self.scope()} "
            f"{probe}"
        )
        return [
            Finding(_QUESTION, *self._advice()),
            limits_finding(limits),
        ]

    def _legend(self) -> str:
        after = f"The loss is held-out loss after {self.frame['step'].max()} steps."
        return sentences(after, self.scope(), self._only_these_rows())

    def _only_these_rows(self) -> str:
        measured = self.frame.filter(PROBE_PARTS[:1]).notna().any(axis="columns")
        if measured.groupby(self.frame["task"]).any().all():
            return ""
        return (
            "A probe's sampling error was not measured, which takes several rows or batches, so "
            "the decision holds for these probe rows only."
        )

    def _advice(self) -> tuple[str, str]:
        answer, running, out = self._decision
        margin = f"{self.margin():.3g}"
        if answer == NO_VERDICT:
            return (
                "No verdict.",
                "That is because "
                f"{self.unsound(self.frame) or 'every choice had a repeat that was not finite'}.",
            )
        named = (f"{choice} (not finite)" if choice in self._failed else choice for choice in out)
        ruled_out = f" Ruled out: {', '.join(named)}." if out else ""
        if answer == "no practical difference":
            return (
                "No practical difference.",
                f"All choices end within {margin} of each other in loss.",
            )
        if answer == "trade-off":
            remaining = self.summary[self.summary["choice"].isin(running)]
            leaders = remaining.loc[remaining.groupby("task")["mean"].idxmin()]
            lowest = "; ".join(
                f"on the {row.task} task, {row.choice}" for row in leaders.itertuples()
            )
            figures = self._trade(dict(zip(leaders["task"], leaders["choice"], strict=True)))
            detail = f"What gains on one task loses on the other. The lowest loss: {lowest}."
            return "A trade-off.", sentences(detail, figures, self._warm_up(), ruled_out.strip())
        if answer == "cannot tell":
            return "Cannot tell.", f"{self._open(running, margin)}.{ruled_out}"
        equals = f" As good: {', '.join(running[1:])}." if running[1:] else ""
        return (
            f"Choose: {answer}.",
            f"No other choice that stayed finite is better by {margin} in loss on any task."
            f"{equals}{ruled_out}",
        )

    def _trade(self, leaders: dict[str, str]) -> str:
        loss = self.summary.set_index(["task", "choice"])["mean"]
        new, old = leaders["new"], leaders["old"]
        return (
            f"Against {new}, {old} costs {loss['new', old] - loss['new', new]:.2g} on the new task "
            f"and saves {loss['old', new] - loss['old', old]:.2g} on the old."
        )

    def _warm_up(self) -> str:
        table = self.contrasts
        pairs = table[
            table["against"].map(lambda name: "warm" in name)
            & table["choice"].map(lambda name: "warm" not in name)
        ]
        pairs = pairs[[row.against.startswith(row.choice) for row in pairs.itertuples()]]
        if needing := list(pairs.loc[pairs["effect"] == "harmful", "choice"].unique()):
            return f"A warm-up is needed with: {', '.join(needing)}."
        if not len(pairs):
            return ""
        is_clear = (pairs["effect"] == "harmless").all()
        return "No warm-up is needed." if is_clear else "Whether a warm-up is needed is open."

    def _open(self, running: list[str], margin: str) -> str:
        """What is known, the question that is still open, and what would settle that one."""
        table = self.contrasts[~self.contrasts["against"].isin(self._failed)]
        effects = {x: set(table.loc[table["choice"] == x, "effect"]) for x in running}
        means = self.summary.groupby("choice")["mean"].mean()
        leader = min(running, key=means.__getitem__)
        unclear = table[table["choice"].isin(running) & (table["effect"] == "unclear")]
        if safe := [x for x in running if effects[x] == {"harmless"}]:
            known = (
                f"But {safe[0]} is safe: no other choice is better by {margin} in loss on any "
                "task. Whether another is worse by that much is open"
            )
        elif "unclear" in effects[leader]:
            unclear = unclear[unclear["choice"] == leader]
            known = (
                f"So far {leader} has the lowest mean loss. Whether it is within {margin} of every "
                "other choice is open"
            )
        else:
            known = f"The intervals leave it open at a margin of {margin}"
        return f"{known}: {self._cure(unclear)}"

    def _cure(self, unclear: pd.DataFrame) -> str:
        if unclear.empty:
            return (
                "no choice is within the margin of all the others, so try a wider "
                + self.option("margin")
            )
        keys = unclear[["task", "choice", "against"]].itertuples(index=False)
        excesses = [self._excesses[tuple(key)] for key in keys]
        return self.what_would_settle(excesses, self.margin(), self.noise_floor.get("loss", 0))

    def sections(self) -> list[Section]:
        first, floor = self.frame["choice"].iloc[0], self.noise_floor.get("loss", 0)
        figures = []
        for task, rows in self._paired.groupby("task", sort=False):
            losses = curve_plot(
                self.curves[self.curves["task"] == task],
                "step",
                "choice",
                (f"Loss on the {task} task", "step", "held-out loss"),
            )
            paired = self.summarised(rows, ["choice", "step"], "difference")
            gaps = curve_plot(
                paired,
                "step",
                "choice",
                (f"Against {first}, {task} task", "step", "difference in loss"),
                floor,
            )
            figures += [
                (losses, f"Bands are 95% intervals over {self.unit}s."),
                (gaps, "Paired on the same batches; below zero is better."),
            ]
        for task in self.frame["task"].unique():
            ends = {c: rows for (t, c), rows in self._final.items() if t == task and c != first}
            lines = {
                c: (self.units(r, "difference"), self.estimate(r, "difference"))
                for c, r in ends.items()
            }
            figure = dot_plot(
                lines,
                f"At the end, {task} task",
                f"loss minus that of {first}",
                self.margin(),
                "margin",
            )
            bars = "The bars leave out the probe's error; the table of paired differences decides."
            figures.append((figure, f"Each dot is one {self.unit}. {bars}"))
        order = {choice: index for index, choice in enumerate(self.frame["choice"].unique())}
        once = self.contrasts[
            self.contrasts["choice"].map(order) > self.contrasts["against"].map(order)
        ]
        text = (
            "Each choice's final loss minus the other's. These intervals hold all together at "
            "95%, include the probe's sampling error if it was measured, and decide the "
            "recommendation."
        )
        return [
            Section("The measurement", "", figures),
            Section("Final loss", table=self.summary),
            Section("Paired differences", text, table=once),
            self.controls_section(),
        ]
