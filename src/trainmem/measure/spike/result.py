"""The result of `spike`: the culprits, where their damage lives, and the remedy."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trainmem.measure.results.report import Report
from trainmem.measure.results.result import number
from trainmem.report.page import Finding, Section
from trainmem.report.text import counted, listed, sentences

if TYPE_CHECKING:
    from matplotlib.figure import Figure

AS_IT_IS, SKIP, CLIP, ROLL_BACK, HOLD = "go on", "skip", "clip", "roll back", "hold the rate"
# The cheapest first. The last four need a checkpoint from before the spike.
_REMEDIES = (
    AS_IT_IS,
    "reset the first moment",
    "reset the second moment",
    SKIP,
    HOLD,
    ROLL_BACK,
    CLIP,
)
_KEEP_THE_SECOND_MOMENT = _REMEDIES[:2]
_DAMAGE, _WITHOUT = "damage in the ", "without update "
_ENDING = 3  # readings whose mean is a branch's final loss
_ALIKE = 0.05  # of the level; remedies that end this close count as equally good
_SWOLLEN = 3  # times a moment's size without the culprits
_ODD = 0.4  # in the logarithm: a tensor's statistic stands out from half as much again


def _harm(row: dict[str, Any]) -> str:
    if not row["lasts"]:
        return "no harm alone in this window."
    lasts = row["lasts"]
    span = (
        "to the end of the window" if math.isinf(lasts) else f"for {counted(int(lasts), 'update')}"
    )
    return f"the loss is up to {number(row['peak'], False)} higher, and stays up {span}."


class SpikeResult(Report):
    measurement, title = "spike", "A loss spike"

    @property
    def _about(self) -> dict[str, Any]:
        return dict(self.manifest["spike"])

    @property
    def culprits(self) -> list[dict[str, Any]]:
        return list(self._about["culprits"]) if self._holds else []

    @cached_property
    def _curves(self) -> pd.DataFrame:
        """The held-out loss by update and branch. One that is not finite is infinite."""
        return self.frame.pivot(index="update", columns="branch", values="held_out").fillna(np.inf)

    @cached_property
    def _original(self) -> pd.DataFrame:
        return self.frame[self.frame["branch"] == AS_IT_IS].set_index("update")

    @property
    def _margin(self) -> float:
        about = self._about
        return float(max(_ALIKE * abs(about["level"]), about["threshold"] / 5))

    @cached_property
    def summary(self) -> pd.DataFrame:
        """Each remedy's held-out loss at the end of the window, and at its worst."""
        names = [name for name in _REMEDIES if name in self._curves]
        curves = self._curves[names]
        worst = curves.loc[self._about.get("onset", 0) :].max()
        table = {"remedy": names, "final": curves.tail(_ENDING).mean(), "worst": worst}
        return pd.DataFrame(table).reset_index(drop=True)

    def brief(self) -> pd.DataFrame:
        return self.summary

    @property
    def recommendation(self) -> str | None:
        """The cheapest remedy that ends as well as any."""
        if self._about["cause"] == "none" or not self._holds:
            return None
        table = self.summary
        if self._stays_slow:
            table = table[~table["remedy"].isin(_KEEP_THE_SECOND_MOMENT)]
        good = table["final"] <= table["final"].min() + self._margin
        return str(table.loc[good, "remedy"].iloc[0])

    @property
    def _stays_slow(self) -> bool:
        """Is the second moment still swollen at the end? The window's losses hardly show that."""
        times, decay = (self._about[name].get("second moment") for name in ("excess", "decay"))
        if not (times and decay):
            return False
        later = self._curves.index[-1] - self._about["culprits"][-1]["update"]
        return bool(1 + (times - 1) * decay**later > _SWOLLEN)

    @cached_property
    def influence(self) -> pd.DataFrame:
        """For recent updates, the share of the spike's area that goes if one alone is left out."""
        names = [name for name in self._curves if name.startswith(_WITHOUT)]
        level = self._about.get("level", 0)
        areas = (self._curves.loc[self._about.get("onset", 0) :] - level).clip(0, 1e30).sum()
        rows = [
            (int(name.removeprefix(_WITHOUT)), 1 - areas[name] / areas[AS_IT_IS]) for name in names
        ]
        table = pd.DataFrame(rows, columns=["update", "removes"])
        table = table.join(self._original[["loss", "gradient_norm"]], on="update")
        return table.sort_values("removes", ascending=False, ignore_index=True)

    @cached_property
    def damage(self) -> pd.DataFrame:
        """What each part of the state does alone, and for how many updates that `lasts`."""
        rows = []
        for name in (name for name in self._curves if name.startswith(_DAMAGE)):
            start = self._about["culprits"][-1]["update"]
            excess = (self._curves[name] - self._curves[SKIP]).loc[start:].to_numpy()
            above = np.flatnonzero(excess > self._margin)
            lasts = math.inf if len(excess) - 1 in above else above[-1] + 1 if len(above) else 0
            rows.append((name.removeprefix(_DAMAGE), excess.max(), excess[-_ENDING:].mean(), lasts))
        table = pd.DataFrame(rows, columns=["state", "peak", "final", "lasts"])
        return table.sort_values("peak", ascending=False, ignore_index=True)

    def findings(self) -> list[Finding]:
        limits = Finding(
            "What this does not show.",
            "",
            f"Each figure is one rerun, and ends at update {self._curves.index[-1]}. A spike is a "
            "rise of the held-out loss beyond its own jitter, beyond the training loss's scatter "
            "and beyond a tenth of its level.",
        )
        if self._about["cause"] == "none":
            return [self._no_spike(), limits]
        return [
            self._spike(),
            self._cause(),
            *self._others(),
            *self._where(),
            self._advice(),
            limits,
        ]

    def _no_spike(self) -> Finding:
        losses, first = self._original["loss"], self._about["first"]
        detail = f"The held-out loss has none in updates {first} to {losses.index[-1]}."
        if losses.max() > 3 * abs(losses.median()):
            detail += (
                f" Update {losses.idxmax()} has a training loss of {losses.max():.3g}, against "
                f"{losses.median():.3g} as a rule, but it did the model no lasting harm."
            )
        return Finding("Is there a spike?", "No.", detail)

    def _spike(self) -> Finding:
        about = self._about
        top = self._curves.loc[about["peak"], AS_IT_IS]
        how = f"peaks at {top:.3g}" if math.isfinite(top) else "is no longer finite"
        end = self._curves[AS_IT_IS].iloc[-1]
        detail = (
            f"The held-out loss starts at {about['level']:.3g}, and {how} after update "
            f"{about['peak']}."
        )
        ending = f"It is {end:.3g} at the end." if math.isfinite(end) else ""
        return Finding(
            "Is there a spike?", f"Yes, from update {about['onset']}.", sentences(detail, ending)
        )

    def _cause(self) -> Finding:
        about, question = self._about, "What caused it?"
        rate = "The learning rate did not jump."
        if jump := about["jump"]:
            before, after = self._original.loc[[jump - 1, jump], "rate"]
            rate = f"The learning rate went from {before:.3g} to {after:.3g} at update {jump}."
        if about["cause"] == "rate":
            return Finding(
                question, "No batch is at fault.", f"{rate} At the old rate there is no spike."
            )
        if about["cause"] == "instability":
            detail = (
                "No batch stands out, and leaving out any of several avoids the spike, so training "
                "is on the edge of stability; lower the rate."
            )
            return Finding(question, "No batch is at fault.", f"{detail} {rate}")
        if about["cause"] == "unknown":
            detail = (
                "Leaving out the updates that stand out does not remove it. The rate may be too "
                "high, or the data may have changed for good; if it began at the window's edge, "
                "widen that."
            )
            return Finding(question, "No batch is shown to be at fault.", f"{detail} {rate}")
        numbers = [str(culprit["update"]) for culprit in self.culprits]
        several = len(numbers) > 1
        answer = f"The {'batches of updates' if several else 'batch of update'} {listed(numbers)}."
        lines = [
            f"Without {'them' if several else 'it'} there is no spike.",
            *map(self._data, self.culprits),
        ]
        return Finding(question, answer, "\n".join([*lines, rate] if jump else lines))

    def _data(self, culprit: dict[str, Any]) -> str:
        update, calm = culprit["update"], self._original.loc[: self._about["onset"] - 1]
        figures = [
            f"a {name} of {self._original.loc[update, column]:.3g} (as a rule "
            f"{calm[column].median():.3g})"
            for column, name in (("loss", "loss"), ("gradient_norm", "gradient norm"))
        ]
        text = f"Update {update} has {listed(figures)}."
        if not culprit["data"]:
            return text
        first = culprit["data"][0]
        values = ", ".join(
            "nan" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
            for value in first["begins"]
        )
        shape = "×".join(map(str, first["shape"]))
        rank = (
            f" on rank {first['rank']}"
            if self.manifest.get("capture", {}).get("ranks", 1) > 1
            else ""
        )
        value = "not finite" if first["value"] is None else f"{first['value']:.3g}"
        odd = f"stands out ({first['statistic']} {value}, as a rule {first['usual']:.3g})"
        how = odd if first["unusual"] > _ODD else "looks like the others, so check its labels"
        return (
            f"{text} Its {shape} {first['dtype']} tensor{rank} {how}. Row {first['row']} begins "
            f"{values}."
        )

    def _others(self) -> list[Finding]:
        blamed = [culprit["update"] for culprit in self.culprits]
        table = self.influence[~self.influence["update"].isin(blamed)]
        shares = [
            f"{row.update} "
            f"({f'removes {row.removes:.0%}' if row.removes >= 0 else 'makes it worse'})"
            for row in table.itertuples()
        ]
        question = "What does leaving out another recent update do?"
        return [Finding(question, "", f"By influence: {listed(shares)}.")] if shares else []

    def _where(self) -> list[Finding]:
        if not len(self.damage):
            return []
        lines = [
            f"The {row['state']}: {sentences(_harm(row), self._fading(row['state']))}"
            for row in self.damage.to_dict("records")
        ]
        left = self.damage[self.damage["lasts"] == math.inf].sort_values("final", ascending=False)
        answer = f"Mostly in the {(worst := self.damage['state'].iloc[0])}."
        if len(left) and left["state"].iloc[0] != worst:
            answer += f" What is left at the end comes from the {left['state'].iloc[0]}."
        return [Finding("Where does the damage live?", answer, "\n".join(lines))]

    def _fading(self, moment: str) -> str:
        times, decay = (self._about[name].get(moment) for name in ("excess", "decay"))
        if not times or times < _SWOLLEN:
            return ""
        text = f"Its typical value is {times:,.0f} times that without the culprit"
        if decay:
            updates = math.log(times - 1) / -math.log(decay)
            text += f", and at its decay of {decay:g} is down to twice in {updates:,.0f} updates"
        slower = " Until then the steps are smaller." if moment == "second moment" and decay else ""
        return f"{text}.{slower}"

    def _advice(self) -> Finding:
        about = self._about
        blamed = [culprit["update"] for culprit in self.culprits]
        first = blamed[0] if blamed else about["onset"]
        back = (
            "Go back to a checkpoint before update "
            f"{about['jump'] if self.recommendation == HOLD else first}, and"
        )
        answers = {
            AS_IT_IS: "Go on: it recovers by itself.",
            SKIP: f"{back} skip {'those batches' if blamed[1:] else 'that batch'}.",
            HOLD: f"{back} keep the rate as it was.",
            ROLL_BACK: f"{back} take up the data after update {max([about['noticed'], *blamed])}.",
            CLIP: f"{back} clip the gradient's norm at {about['clip'] or math.nan:.3g}.",
        }
        best = self.recommendation or AS_IT_IS
        finals = self.summary.set_index("remedy")["final"]
        if not finals[best] <= about["level"] + about["threshold"]:
            answer = "None of the remedies brings the loss back; go back further, at a lower rate."
        else:
            answer = answers.get(
                best, f"{best.capitalize()} after update {about['noticed']}, and go on."
            )
        detail = (
            f"Of the remedies that end within {self._margin:.2g} of the best, '{best}' is the "
            f"cheapest. It ends at {finals[best]:.3g}, and going on at {finals[AS_IT_IS]:.3g}."
        )
        if self._stays_slow:
            detail += (
                " Those that keep the swollen second moment are ruled out, as they slow training."
            )
        return Finding("What should I do?", answer, detail)

    def cautions(self) -> list[str]:
        return list(self.manifest["cautions"])

    def settings(self) -> dict[str, object]:
        replays = f"{self._about['replays']:.1f} times the window"
        return {
            "replayed": replays,
            **{name: self.manifest[name] for name in ("learner", "versions")},
        }

    def to_dict(self) -> dict[str, Any]:
        about = self._about
        return {
            **super().to_dict(),
            **{name: about.get(name) for name in ("cause", "onset", "peak", "replays")},
            "culprits": self.culprits,
            "recommendation": self.recommendation,
            **{name: getattr(self, name).to_dict("records") for name in ("influence", "damage")},
        }

    def _figure(self) -> "Figure":
        from trainmem.report.style import FAINT, INK, logarithmic, panel

        shown = self._curves[list(self.summary["remedy"])].replace(np.inf, np.nan)
        with panel((7.5, 4.2)) as (figure, axes):
            for name, curve in shown.items():
                style: dict[str, Any] = {"color": INK} if name == AS_IT_IS else {}
                is_main = name in (AS_IT_IS, self.recommendation)
                axes.plot(
                    curve, label=name, linewidth=2.2 if is_main else 1, zorder=2 + is_main, **style
                )
            for culprit in self.culprits:
                axes.axvline(culprit["update"], color=FAINT, linestyle=":")
            # A remedy that blows up would flatten the spike itself.
            low, high = shown.min(axis=None), shown[AS_IT_IS].max()
            if 0 < 5 * low < high:
                axes.set_ylim(low / 1.2, min(shown.max(axis=None), 10 * high) * 1.2)
                logarithmic(axes, "y")
            elif high > low:
                axes.set_ylim(
                    low - (high - low) / 10,
                    min(shown.max(axis=None), 2 * high - low) + (high - low) / 10,
                )
            axes.locator_params(axis="x", integer=True)
            axes.set(xlabel="update", ylabel="held-out loss", title="The spike and its remedies")
            figure.legend(loc="outside right upper")
        return figure

    def sections(self) -> list[Section]:
        caption = (
            "Black is the run as it is, and the other thick line the recommended remedy. Dotted "
            "lines are culprits."
        )
        data = [
            {"update": culprit["update"], **tensor}
            for culprit in self.culprits
            for tensor in culprit["data"]
        ]
        tables = {
            "Remedies": self.summary,
            "Where the damage lives": self.damage,
            "Recent updates": self.influence,
            "The culprits' data": pd.DataFrame(data).drop(
                columns=["unusual", "begins"], errors="ignore"
            ),
        }
        shown = [Section(title, table=table) for title, table in tables.items() if len(table)]
        return [Section("The picture", "", [(self._figure(), caption)]), *shown]
