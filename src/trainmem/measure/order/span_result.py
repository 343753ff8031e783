"""The result of `trainmem measure order-cost`: a stream's regimes, their cost, and the cure."""

import math
from functools import cached_property
from typing import Any

import pandas as pd

from trainmem.measure.order.plots import forgetting_plot
from trainmem.measure.order.prices import (
    HELD_OUT,
    REGIME_MIMIC,
    RESHUFFLED,
    SCRIPT,
    Prices,
    buffer_name,
)
from trainmem.measure.order.result import SAME_SHAPE, WHOLE_UPDATES
from trainmem.measure.order.stream import MOSTLY, StreamFacts
from trainmem.measure.results.result import ComparedRows, Result, number
from trainmem.report.page import Finding, Section, limits_finding, listing
from trainmem.report.plots import excess_plot
from trainmem.report.text import counted, first_few, listed, sentences
from trainmem.stats.effect import Effect
from trainmem.stats.excess import recovery

_MOST_LISTED = 8  # stretches in a sentence
_ONLY_HERE = "harmless within these updates"


class SpanResult(Result):
    measurement, title = "order_cost", "What the data stream remembers"

    def __init__(self, frame: pd.DataFrame, manifest: dict[str, Any]) -> None:
        super().__init__(frame, manifest)
        self._stream = StreamFacts(**manifest["stream"])
        self._prices = Prices(frame, self._stream.is_independent, manifest["analysis"]["margin"])

    @property
    def metric(self) -> str:
        return "loss"

    @property
    def noise_floor(self) -> dict[str, float]:
        """It has none of its own, since any rounding noise is in the spread of the reshuffles."""
        return {}

    def margin(self, metric: str = "loss") -> float:
        return self._prices.margin

    def compared(self) -> ComparedRows:
        """The script's order, against each reshuffle."""
        steps = self.summary.loc[self.summary["order"] == SCRIPT, "step"]
        gaps = pd.DataFrame(self._prices.excess(SCRIPT, len(steps)).units, columns=steps)
        rows = gaps.rename_axis("repeat").reset_index().melt("repeat", value_name="excess")
        rows = rows.assign(seed=0, order=SCRIPT, step=rows["step"].astype(int))
        return ComparedRows(rows, ["order"], "excess", "excess loss", "step")

    @property
    def regimes(self) -> list[dict[str, Any]]:
        """Each stretch's `name`, its `first` and `last` update, and whether its regime `recurs`."""
        recurring = self._stream.recurring
        return [{**row, "recurs": row["name"] in recurring} for row in self._stream.regimes]

    @property
    def effective_batch(self) -> float:
        """So many independent rows leave as much noise as a batch does, within a regime."""
        return float(self._batch / self._stream.inflation)

    @property
    def buffer(self) -> int | None:
        """The smallest that is shown to be harmless. None if none is needed, or none is known."""
        return self._buffer_here if self._is_typical else None

    @cached_property
    def _buffer_here(self) -> int | None:
        stream, effect = self._stream, self._prices.effect(SCRIPT)
        if effect == "harmless":
            return None
        whole = stream.rows if effect == "harmful" else None  # that is the reshuffle itself
        return self._prices.smallest_harmless(stream.buffer_sizes) or whole

    @property
    def _correlated(self) -> float | None:
        return None if self._stream.correlated is None else max(1.0, self._stream.correlated)

    @property
    def _batch(self) -> int:
        return int(self._stream.batch * self.manifest["capture"]["ranks"])

    @property
    def _reaches_the_end(self) -> bool:
        return bool(self.manifest["capture"].get("horizon", {}).get("is_end"))

    @property
    def _is_typical(self) -> bool:
        """Only a span that covers the run is known to be like the whole stream."""
        return self._stream.begins_early and self._reaches_the_end

    def _effect(self, order: str) -> Effect:
        effect = self._prices.effect(order)
        return "unclear" if effect == "harmless" and not self._is_typical else effect

    @property
    def _orders(self) -> list[str]:
        orders = [SCRIPT, REGIME_MIMIC, *map(buffer_name, self._stream.buffer_sizes)]
        return [order for order in orders if self._prices.runs(order)]

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The excess over the reshuffles, at each step after which the probe was read."""
        tables, held_out = [], self.frame[self.frame["rows"] == HELD_OUT]
        for order in self._orders:
            steps = held_out.loc[held_out["order"] == order, "step"].unique()
            excess = self._prices.excess(order, len(steps))
            low, high = excess.interval()
            figures = {"mean": excess.mean, "low": low, "high": high, "unit": "repeat"}
            runs = self._prices.runs(order)
            tables.append(pd.DataFrame({"order": order, "step": steps, **figures, "n": runs}))
        return pd.concat(tables, ignore_index=True)

    @cached_property
    def verdicts(self) -> pd.DataFrame:
        """One row for each order. Its effect is that of its `final` excess."""
        rows = []
        for order, curve in self.summary.groupby("order", sort=False):
            name, last = str(order), curve.iloc[-1]
            steps, means = curve["step"].to_numpy(), curve["mean"].fillna(math.inf).to_numpy()
            row = {"order": name, "effect": self._effect(name), "final": self._prices.cost(name)}
            row |= {"low": last["low"], "high": last["high"], "runs": last["n"]}
            row |= {"peak": means.max(), "peak_step": steps[means.argmax()]}
            row["recovery"] = recovery(steps, means, self._prices.margin)
            row["correlated"] = self._correlated if name == SCRIPT else None
            rows.append({**row, "mimic": name == REGIME_MIMIC, "note": self._note(name)})
        return pd.DataFrame(rows)

    def _note(self, order: str) -> str:
        if self._effect(order) != self._prices.effect(order):
            return _ONLY_HERE
        if self._stream.movable < MOSTLY:
            return WHOLE_UPDATES
        return SAME_SHAPE if self._stream.is_ragged else ""

    @cached_property
    def _regime_losses(self) -> pd.DataFrame:
        """Along the script's order, by update and regime."""
        rows = self.frame[(self.frame["order"] == SCRIPT) & (self.frame["rows"] != HELD_OUT)]
        rows = rows.assign(update=rows["step"] + self._stream.first - 1)
        return rows.pivot(index="update", columns="rows", values="loss")[rows["rows"].unique()]

    @cached_property
    def forgotten(self) -> pd.DataFrame:
        """Each regime's loss: as its last stretch ends, at the end, and after a reshuffled run."""
        losses, frame = self._regime_losses, self.frame
        ends = {regime["name"]: regime["last"] for regime in self._stream.regimes}
        reshuffled = frame[(frame["order"] == RESHUFFLED) & (frame["repeat"] == 0)]
        mixed = reshuffled.groupby("rows")["loss"].last(skipna=False)
        rows = [
            (name, losses.loc[ends[name], name], losses[name].iloc[-1], mixed[name])
            for name in losses
        ]
        return pd.DataFrame(rows, columns=["regime", "learnt", "final", "reshuffled"])

    def brief(self) -> pd.DataFrame:
        return self.verdicts[["order", "effect", "final", "low", "high", "runs"]]

    def to_dict(self) -> dict[str, Any]:
        advised = buffer_name(self.buffer) if self.buffer else None
        if self._effect(SCRIPT) == "harmless":
            advised = SCRIPT
        return {
            **super().to_dict(),
            "margin": self._prices.margin,
            "verdicts": self.verdicts.to_dict("records"),
            "recommendation": advised,
            "regimes": self.regimes,
            "buffer": self.buffer,
            "long_memory": self._prices.long_memory,
            "batch": self._batch,
            "effective_batch": self.effective_batch,
            "forgotten": self.forgotten.to_dict("records"),
        }

    def findings(self) -> list[Finding]:
        answer = Finding("Is the order good enough?", self._answer(), self._losses())
        scope = "It prices the order of these rows, not their selection, from one starting state."
        limits = limits_finding(scope)
        return [answer, *self._advice(), self._memory(), *self._forgetting(), limits]

    def _answer(self) -> str:
        effect, row = self._prices.effect(SCRIPT), self.verdicts.iloc[0]
        where = f"updates {self._stream.first:,} to {self._stream.last:,}"
        if effect == "harmful" and math.isinf(row["final"]):
            return "No: training diverges in this order, and in no reshuffle."
        if effect == "harmful":
            when = "in final loss" if self._reaches_the_end else f"in loss over {where}"
            return f"No: it costs {row['final']:.3g} {when}."
        if effect == "unclear":
            return "Cannot tell."
        if not self._is_typical:
            return f"Cannot tell. It costs nothing within {where}, but the rest may differ."
        if self._stream.movable < MOSTLY:
            return "The order of the updates is; which rows share an update was not tested."
        return "Yes: shuffling better would gain nothing that matters."

    def _losses(self) -> str:
        prices, row = self._prices, self.verdicts.iloc[0]
        if math.isnan(prices.final(RESHUFFLED)):
            return "Every reshuffle diverged; try a lower learning rate."
        reshuffles = counted(prices.runs(RESHUFFLED) - prices.diverged_reshuffles, "reshuffle")
        ends = (
            f"The held-out loss ends at {prices.final(SCRIPT):.4g}, and at "
            f"{prices.final(RESHUFFLED):.4g} in {reshuffles} of the same rows."
        )
        if prices.effect(SCRIPT) == "harmless" and not row["high"] <= prices.margin:
            return f"{ends} Its gradients are uncorrelated, so that gap is one order's luck."
        return f"{ends} A cost matters above {number(prices.margin, False)} (--margin)."

    def _advice(self) -> list[Finding]:
        answer, detail = "", ""
        is_wanted = self._is_typical or self._prices.effect(SCRIPT) == "harmful"
        if is_wanted and (size := self._buffer_here):
            answer, detail = self._buffer_advice(size)
        elif self._prices.effect(SCRIPT) == "unclear" and not math.isnan(self._prices.margin):
            high = self.verdicts["high"].iloc[0]
            answer = "Pass a higher --repeats."
            if math.isfinite(high):
                answer = f"The cost is at most {high:.3g}. If that could matter, shuffle all rows."
                detail = "For a verdict, pass the --margin that you would mind."
        if not self._is_typical:
            answer = answer or "Measure the whole run."
            detail = sentences(detail, self._how_to_cover())
        return [Finding("What should I do?", answer, detail)] if answer else []

    def _how_to_cover(self) -> str:
        start, end = "", ""
        if not self._stream.begins_early:
            start = "To cover its start, pass --at 0 with a command that does not resume."
        if not self._reaches_the_end:
            reason = self.manifest["capture"].get("horizon", {}).get("reason", "")
            end = sentences(reason, "To go further, lift that limit, and pass a new --out.")
        return sentences(start, end)

    def _buffer_advice(self, size: int) -> tuple[str, str]:
        stream, prices = self._stream, self._prices
        rows = f"{size:,} rows" + (" on each rank" if self.manifest["capture"]["ranks"] > 1 else "")
        tried = [s for s in stream.buffer_sizes if s < size and prices.runs(buffer_name(s))]
        smaller = ""
        if tried:
            name = buffer_name(tried[-1])
            doubt = ", which may be harmless too" if prices.effect(name) == "unclear" else ""
            smaller = f"{name.capitalize()} costs {number(prices.cost(name), False)}{doubt}."
        if not self._is_typical:
            cure = f"For these updates alone, a buffer of {rows} is enough."
            return "Shuffle better.", sentences(cure, smaller)
        if size == stream.rows:
            return f"Shuffle all {rows}: no smaller buffer is shown to be harmless.", smaller
        share = f"Of the run's {stream.rows:,} rows, that is the fewest"
        verb = "Pass" if prices.effect(SCRIPT) == "harmful" else "To be safe, pass"
        return (
            f"{verb} the stream through a shuffle buffer of {rows}.",
            sentences(f"{share} that are shown to be harmless.", smaller),
        )

    def _memory(self) -> Finding:
        stream, question = self._stream, "What does the stream remember?"
        if len(stream.regimes) == 1:
            answer = "Nothing: it" if stream.is_independent else "It"
            return Finding(question, f"{answer} has one regime.", self._within())
        recur = "none recurs"
        if names := stream.recurring:
            recur = f"{listed(names)} {'recurs' if len(names) == 1 else 'recur'}"
        if names == stream.names:
            recur = "all recur"
        stretches = [f"{r['name']} {r['first']}–{r['last']}" for r in stream.regimes]
        where = f"By update: {first_few(stretches, _MOST_LISTED)}."
        answer = f"It has {len(stream.names)} regimes, and {recur}."
        return Finding(question, answer, sentences(where, self._within(), self._mimic()))

    def _within(self) -> str:
        stream = self._stream
        if self._correlated is None:
            return "Within a regime the gradients do not vary, or are not finite."
        horizon = "the optimizer has no momentum"
        if stream.horizon > 1:
            horizon = f"momentum averages over {stream.horizon:.0f}"
        updates, effective = _rounded(self._correlated), _rounded(self.effective_batch)
        return (
            f"Within a regime, a batch of {self._batch:,} rows acts like {effective} independent "
            f"ones. Gradients stay correlated for {updates} updates (1 is the least), and "
            f"{horizon}."
        )

    def _mimic(self) -> str:
        prices = self._prices
        if not prices.runs(REGIME_MIMIC) or prices.effect(SCRIPT) != "harmful":
            return ""
        cost = prices.cost(REGIME_MIMIC)
        mimic = "A Markov mimic, which keeps only which regime follows which,"
        if math.isinf(cost):
            return f"{mimic} diverges."
        if rest := prices.long_memory:
            return f"{mimic} costs {cost:.3g}. The other {rest:.3g} is long memory."
        return f"{mimic} costs {cost:.3g}. Long memory is not shown to add to that."

    def _forgetting(self) -> list[Finding]:
        table = self.forgotten.assign(lost=self.forgotten["final"] - self.forgotten["learnt"])
        lost = table[table["lost"] > self._prices.margin]
        if lost.empty or self._prices.effect(SCRIPT) == "harmless":
            return []
        worst = lost.loc[lost["lost"].idxmax()]
        detail = (
            f"The loss on {worst['regime']}'s rows is {worst['learnt']:.3g} when the stream leaves "
            f"them, and {worst['final']:.3g} at the end. A reshuffle ends at "
            f"{worst['reshuffled']:.3g}."
        )
        return [Finding("What is forgotten?", f"{listed(lost['regime'])}.", detail)]

    def cautions(self) -> list[str]:
        cautions = []
        if self._stream.movable < MOSTLY:
            cautions.append(
                f"In {1 - self._stream.movable:.0%} of the updates the rows could not be "
                "moved, so those were shuffled whole. The cost of like rows in one batch is left "
                "out, and counts of rows may be a guess."
            )
        elif self._stream.is_ragged:
            cautions.append(
                "The batches differ in shape, and rows moved only between those of one shape. So "
                "a full shuffle may gain more."
            )
        capture = self.manifest["capture"]
        follows = capture.get("probe_from") != "evaluation" and "held_out" not in capture
        if follows and len(self._stream.regimes) > 1:
            cautions.append(
                "The probe is the data that follows these updates, which may be of one regime, and "
                "the cost is that on such rows."
            )
        if diverged := self._prices.diverged_reshuffles:
            cautions.append(f"{counted(diverged, 'reshuffle')} diverged, and so did not count.")
        if not self.manifest["analysis"]["is_finished"]:
            cautions.append(
                "The --budget ended the search early. The same command goes on from here."
            )
        return cautions

    def settings(self) -> dict[str, object]:
        stream, manifest = self._stream, self.manifest
        return {
            "histories": f"updates {stream.first:,} to {stream.last:,}",
            "rows": f"{stream.rows:,}, in batches of {stream.batch:,}",
            "margin": number(self._prices.margin, False),
            "learner": listing(manifest["learner"]),
            "versions": listing(manifest["versions"]),
        }

    def sections(self) -> list[Section]:
        curve = self.summary[self.summary["order"] == SCRIPT]
        curve = curve.assign(step=curve["step"] + self._stream.first - 1)
        labels = ("Excess over the reshuffles", "update", "excess held-out loss")
        caption = "The band is a 95% interval, and above the grey margin is worse."
        text = "final is the excess at the end, and low and high are its 95% interval."
        regimes = Section("Regimes", table=pd.DataFrame(self.regimes))
        # The first figure that is drawn is the one that `plot` gives.
        forgetting = self._forgetting_sections()
        figure = excess_plot(curve, "order", labels, self._prices.margin)
        return [*forgetting, Section("The cost", text, [(figure, caption)], self.brief()), regimes]

    def _forgetting_sections(self) -> list[Section]:
        if self.forgotten.empty:
            return []
        reshuffled = self.forgotten.set_index("regime")["reshuffled"]
        figure = forgetting_plot(self._regime_losses, self.regimes, reshuffled)
        caption = (
            "The loss on a sample of each regime's training rows, along the script's order. The "
            "shading shows which regime is being trained on. Diamonds are where a reshuffle ends."
        )
        text = "learnt is the loss as the regime's last stretch ends."
        return [Section("What is learnt and forgotten", text, [(figure, caption)], self.forgotten)]


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}"
