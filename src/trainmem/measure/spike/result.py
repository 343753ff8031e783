"""The result of `spike`: its cause, where a culprit's damage lives, and the remedy that holds."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from trainmem.measure.results.report import Report
from trainmem.measure.results.result import number
from trainmem.measure.spike import names
from trainmem.measure.spike.causes import at_line, cause_finding, figure
from trainmem.measure.spike.names import AS_IT_IS, DAMAGE, ENDING, SKIP, SWOLLEN, WITHOUT
from trainmem.measure.spike.old_format import with_trials
from trainmem.report.page import Finding, Section, limits_finding
from trainmem.report.text import counted, listed, sentences

_WELL_PAST = 100  # updates after the spike's onset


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

    def __init__(self, frame: pd.DataFrame, manifest: dict[str, Any]) -> None:
        about = manifest["spike"]
        if about["cause"] != "none" and "trials" not in about:
            frame, about = with_trials(frame, about)
        super().__init__(frame, {**manifest, "spike": about})
        self._about: dict[str, Any] = about

    @property
    def culprits(self) -> list[dict[str, Any]]:
        return list(self._about["culprits"]) if self._holds else []

    @property
    def recommendation(self) -> str | None:
        """The mildest remedy that held from every start, and ended as well as any."""
        return self._about.get("recommendation") if self._holds else None

    def _course(self, branch: str) -> pd.DataFrame:
        return self.frame[self.frame["branch"] == branch].set_index("update")

    @cached_property
    def _original(self) -> pd.DataFrame:
        return self._course(AS_IT_IS)

    def _branches(self, prefix: str) -> list[str]:
        return [name for name in self.frame["branch"].unique() if name.startswith(prefix)]

    @cached_property
    def trials(self) -> pd.DataFrame:
        """Each remedy from each `start`: its held-out loss at the end and at its worst."""
        rows = []
        for trial in self._about.get("trials", ()):
            course = self._course(names.trial_name(trial["remedy"], trial["start"]))
            readings = course["held_out"].dropna()
            final, worst = readings.tail(ENDING).mean(), readings.loc[self._about["onset"] :].max()
            rows.append({**trial, "final": final, "worst": worst})
        columns = ["remedy", "start", "final", "worst", "spikes_at", "holds"]
        return pd.DataFrame(rows, columns=columns).astype({"spikes_at": "Int64"})

    @cached_property
    def summary(self) -> pd.DataFrame:
        """Each remedy's held-out loss from its worst start, and from how many starts it `held`."""
        if self.trials.empty:
            readings = self._original["held_out"]
            row = (AS_IT_IS, readings.tail(ENDING).mean(), readings.max(), 1, 1)
            return pd.DataFrame([row], columns=["remedy", "final", "worst", "held", "starts"])
        return self.trials.groupby("remedy", sort=False, as_index=False).agg(
            final=("final", "max"),
            worst=("worst", "max"),
            held=("holds", "sum"),
            starts=("holds", "size"),
        )

    def brief(self) -> pd.DataFrame:
        return self.summary

    @cached_property
    def influence(self) -> pd.DataFrame:
        """For recent updates, the share of the spike's area that goes if one alone is left out."""
        about = self._about

        def area(branch: str) -> float:
            curve = self._course(branch).loc[about["onset"] :, about["curve"]]
            return float((curve - about["level"]).clip(0, 1e30).sum())

        rows = [
            (int(name.removeprefix(WITHOUT)), 1 - area(name) / (area(AS_IT_IS) or math.inf))
            for name in self._branches(WITHOUT)
        ]
        table = pd.DataFrame(rows, columns=["update", "removes"])
        table = table.join(self._original[["loss", "gradient_norm"]], on="update")
        return table.sort_values("removes", ascending=False, ignore_index=True)

    @cached_property
    def damage(self) -> pd.DataFrame:
        """What each part of the state does alone, and for how many updates that `lasts`."""
        rows = []
        for name in self._branches(DAMAGE):
            start, clean = self._about["culprits"][-1]["update"], self._course(SKIP)["held_out"]
            excess = (self._course(name)["held_out"] - clean).loc[start:].to_numpy()
            above = np.flatnonzero(excess > max(self._about["margin"], 0.05 * abs(clean.median())))
            lasts = math.inf if len(excess) - 1 in above else above[-1] + 1 if len(above) else 0
            rows.append((name.removeprefix(DAMAGE), excess.max(), excess[-ENDING:].mean(), lasts))
        table = pd.DataFrame(rows, columns=["state", "peak", "final", "lasts"])
        return table.sort_values("peak", ascending=False, ignore_index=True)

    def findings(self) -> list[Finding]:
        if self._about["cause"] == "none":
            first, last = self._about["first"], self._original.index[-1]
            detail = (
                f"In updates {first} to {last}, neither the training loss nor the held-out loss "
                "rises beyond its own jitter. If your log has one there, check that the script "
                "draws the same batches, and begin ten updates before it."
            )
            return [Finding("Is there a spike?", "No.", detail)]
        cause = cause_finding(
            self._about, self._original, self.manifest.get("capture", {}).get("ranks", 1)
        )
        return [self._spike(), cause, self._advice(), *self._where(), self._limits()]

    def _spike(self) -> Finding:
        about = self._about
        top = self._original.loc[about["peak"], about["curve"]]
        how = f"peaks at {top:.3g}" if math.isfinite(top) else "is no longer finite"
        curve = "held-out" if about["curve"] == "held_out" else "training"
        detail = (
            f"The {curve} loss leaves a level of {about['level']:.3g}, and {how} at update "
            f"{about['peak']}."
        )
        return Finding("Is there a spike?", f"Yes, from update {about['onset']}.", detail)

    def _where(self) -> list[Finding]:
        question, damage = "Where does the damage live?", self.damage
        if not damage["lasts"].any():
            return [Finding(question, "It did the model no harm.", "")] if len(damage) else []
        if len(ruined := damage.loc[np.isinf(damage["peak"]), "state"]):
            parts = listed([f"the {state}" for state in sorted(ruined, reverse=True)])
            return [
                Finding(question, f"In {parts}.", "No later update makes the loss finite again.")
            ]
        lines = [
            f"The {row['state']}: {sentences(_harm(row), self._fading(row['state']))}"
            for row in damage.to_dict("records")
        ]
        left = damage[damage["lasts"] == math.inf].sort_values("final", ascending=False)
        answer = f"Mostly in the {(worst := damage['state'].iloc[0])}."
        if len(left) and left["state"].iloc[0] != worst:
            answer += f" What is left at the end comes from the {left['state'].iloc[0]}."
        return [Finding(question, answer, method="\n".join(lines))]

    def _fading(self, moment: str) -> str:
        times, decay = (self._about[name].get(moment) for name in ("excess", "decay"))
        if not times or times < SWOLLEN:
            return ""
        text = f"Its typical value is {times:,.0f} times that without the culprit"
        if decay:
            updates = math.log(times - 1) / -math.log(decay)
            text += f", and at its decay of {decay:g} is down to twice in {updates:,.0f} updates"
        slower = " Until then the steps are smaller." if moment == "second moment" and decay else ""
        return f"{text}.{slower}"

    def _action(self, remedy: str) -> str:
        about, facts = self._about, self._about["facts"]
        blamed = [culprit["update"] for culprit in self.culprits]
        if remedy == names.ONE_MODE:
            return f"Call train() again after the eval(){at_line(facts['eval_line'])}."
        if remedy == names.SHUFFLE:
            return (
                "Shuffle the data across its sources; `trainmem measure order-cost` says how far."
            )
        if remedy == names.KEEP_STATE:
            if facts["of"] == "optimizer":
                return f"Do not reset the optimizer's state{at_line(facts['line'])}."
            return f"Leave out the change of the weights{at_line(facts['line'])}."
        actions = {
            SKIP: f"skip {'those batches' if blamed[1:] else 'that batch'}",
            names.HOLD: f"keep the rate at {figure(facts.get('before'))} or below",
            names.ROLL_BACK: f"take up the data after update {max([about['noticed'], *blamed])}",
            names.CLIP: f"clip the gradient's norm at {figure(about['clip'])}",
        }
        name, _, factor = remedy.partition("*")
        action = f"train at {factor} times the rate" if name == "lr" else f"set {remedy}"
        if remedy.startswith("reset"):
            return f"{remedy.capitalize()} after update {about['noticed']}, and go on."
        starts = self.trials.loc[self.trials["remedy"] == remedy, "start"]
        # Not the latest start: a resume that draws other batches may be too far gone by then.
        before = blamed[0] if remedy == SKIP else int(starts.median()) + 1
        return f"Go back to a checkpoint before update {before}, and {actions.get(remedy, action)}."

    def _advice(self) -> Finding:
        question, best = "What should I do?", self.recommendation
        finals = self.summary.set_index("remedy")["final"]
        going_on = f"Going on ends at {figure(finals[AS_IT_IS])}."
        if not math.isfinite(finals[AS_IT_IS]):
            going_on = "Going on, the loss is not finite."
        if best is None:
            return self._without_a_remedy(going_on)
        if best == AS_IT_IS:
            other = (
                f" Without the culprit it ends at {figure(finals[SKIP])}." if SKIP in finals else ""
            )
            return Finding(question, "Go on: it recovers by itself.", going_on + other)
        starts = list(map(str, self.trials.loc[self.trials["remedy"] == best, "start"]))
        begun = f" Begun after updates {listed(starts)}, it held each time." if starts[1:] else ""
        detail = f"That ends at a held-out loss of {figure(finals[best])}.{begun} {going_on}"
        if self._about["stays_slow"]:
            detail += " It would also keep a swollen second moment, which slows training."
        if best == names.SHUFFLE:
            detail += " Those figures favour whichever source is most like the probe."
        return Finding(question, self._action(best), detail)

    def _without_a_remedy(self, going_on: str) -> Finding:
        tried = self.trials[self.trials["remedy"] != AS_IT_IS]
        answer, detail = "No remedy held. Go back further, and measure from there.", ""
        if tried["holds"].any():
            name = tried.groupby("remedy", sort=False)["holds"].sum().idxmax()
            starts = tried.loc[tried["holds"] & (tried["remedy"] == name), "start"]
            answer = "No remedy held from every start. Go back further, and measure from there."
            detail = f"'{name}' held only if begun after update {' or '.join(map(str, starts))}."
        elif len(tried := tried.dropna(subset="spikes_at")):
            longest = tried.loc[tried["spikes_at"].idxmax()]
            detail = f"'{longest['remedy']}' lasts longest, until update {longest['spikes_at']}."
        return Finding("What should I do?", answer, sentences(detail, going_on))

    def _limits(self) -> Finding:
        last = int(self.frame["update"].max())
        past = last - self._about["onset"]
        detail = (
            f"Remedies were followed to update {last}, {counted(past, 'update')} past the spike."
        )
        if past >= _WELL_PAST:
            return limits_finding(detail)
        detail += " One that only puts it off would pass for a cure."
        return replace(limits_finding(detail), is_method=False)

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
            "evidence": about.get("facts", {}),
            "ruled_out": about.get("ruled_out", {}),
            "culprits": self.culprits,
            "recommendation": self.recommendation,
            **{
                name: getattr(self, name).to_dict("records")
                for name in ("influence", "damage", "trials")
            },
        }

    def sections(self) -> list[Section]:
        from trainmem.measure.spike.plots import remedies_plot, sign_plots

        about, firsts = self._about, self.trials.drop_duplicates("remedy")
        marks = [culprit["update"] for culprit in self.culprits]
        marks += [about["facts"]["update"]] if about.get("facts") else []
        courses = {
            row.remedy: self._course(names.trial_name(row.remedy, row.start))
            for row in firsts.itertuples()
        }
        curve = about.get("curve", "held_out")
        figure = remedies_plot(
            courses or {AS_IT_IS: self._original}, curve, self.recommendation, marks
        )
        caption = "Black is the run as it is."
        if self.recommendation not in (None, AS_IT_IS):
            caption += " The other thick line is the recommended remedy."
        signs = [(sign, "") for sign in sign_plots(self._original, marks)]
        data = [
            {"update": culprit["update"], **tensor}
            for culprit in self.culprits
            for tensor in culprit["data"]
        ]
        tables = {
            "Remedies": self.trials.astype({"spikes_at": "string"}).fillna({"spikes_at": ""}),
            "Where the damage lives": self.damage,
            "Recent updates": self.influence,
            "The culprits' data": pd.DataFrame(data).drop(
                columns=["unusual", "begins"], errors="ignore"
            ),
        }
        shown = [Section(title, table=table) for title, table in tables.items() if len(table)]
        pictures = [
            Section("The picture", "", [(figure, caption)]),
            Section("The run as it is", "", signs),
        ]
        return [*pictures, *shown]
