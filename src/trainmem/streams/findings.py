"""A stream's results in plain words."""

from collections.abc import Sequence

import numpy as np

from trainmem.report.page import Finding
from trainmem.report.text import counted, first_few
from trainmem.stats.long_run import LEAST_DF, SLOW_SHARE
from trainmem.streams.chain import Chain, ClosedClass
from trainmem.streams.components import Component
from trainmem.streams.drift import leaves_for_good, transient_share
from trainmem.streams.mimic import BLOCKS
from trainmem.streams.order import LEAST_STEPS
from trainmem.streams.sequences import Sequences
from trainmem.streams.statistics import Statistics

CANNOT_TELL = "Cannot tell."
SHORT_RUN = 50
THIN_CLASS = 30  # steps; with fewer, a leak of one in ten could have gone unseen


def as_set(labels: Sequence[str], most: int = 6) -> str:
    return "{" + first_few(labels, most) + "}"


def extent(log: Sequences) -> str:
    used = f" and used {len(log.states):,}," if log.left_out else ""
    left_out = ", ".join(f"{count:,} {reason}" for reason, count in log.left_out.items())
    return (
        f"Read {counted(log.rows_read, 'row')}{used} in {counted(len(log.run_names), 'run')}: "
        f"{counted(len(log.labels), 'state')}, {counted(log.transitions, 'transition')}, "
        f"{counted(log.missing, 'missing value')}.{f' Left out: {left_out}.' if left_out else ''}"
    )


def findings(result: Statistics) -> list[Finding]:
    main_findings = [
        _memory(result),
        _policy(result),
        _runs(result),
        _drift(result),
        _classes(result),
    ]
    return [finding for finding in (*main_findings, _error_bars(result)) if finding]


def _memory(result: Statistics) -> Finding:
    acting, test = result.states_only_test is not None, result.order_test
    question = f"Is the {'environment' if acting else 'stream'} Markov?"
    present = "the present state and action" if acting else "the present state"
    evidence = f"First against second order: p = {test.p_calibrated:.2g}."
    if result.order is not None and result.order > 1:
        answer, detail = _long_memory(result, evidence)
        return Finding(question, answer, detail + _binning(result))
    if result.order is None:
        detail = (
            f"{counted(test.steps, 'step')} with two known predecessors, over "
            f"{counted(len(result.log.labels), 'state')}, are too few to rule out longer memory."
        )
        return Finding(question, CANNOT_TELL, f"{detail} {evidence}" if test.df else detail)
    if test.p_calibrated <= 0.05:
        detail = f"There is weak evidence that the state before the present matters. {evidence}"
        return Finding(question, "Probably not.", detail + _binning(result))
    reach = max(t.order for t in result.order_tests if t.enough_data) + 1
    detail = f"Nothing further back was found to help predict the next state, up to {reach} steps."
    if hint := next((t for t in result.order_tests[2:] if t.p_calibrated <= 0.01), None):
        detail = (
            f"There is a hint of longer memory (order {hint.order} against {hint.order + 1}: "
            f"p = {hint.p_calibrated:.2g}), too weak to count among several tests."
        )
    elif result.order == 0 and result.order_tests[0].p_calibrated > 0.05:
        detail = f"Neither the present state nor the last {reach} helped to predict the next."
        return Finding(question, "Yes: no memory was found at all.", f"{detail} {evidence}")
    return Finding(question, f"Yes, as far as tested: {present} is enough.", f"{detail} {evidence}")


def _binning(result: Statistics) -> str:
    if "bins" not in result.settings:
        return ""
    return (
        " This holds for the bins, and may not for the numbers: binning a Markov series, such as "
        "an AR(1) series, gives it memory too. If that is the cause, more bins will weaken it."
    )


def _long_memory(result: Statistics, evidence: str) -> tuple[str, str]:
    order = result.order or 0
    if order > 2:
        p = result.order_tests[order - 1].p_calibrated
        evidence += f" Order {order - 1} against {order}: p = {p:.2g}."
    within = result.order_within_runs
    if result.sharing and result.sharing.differ and within is not None and within < 2:
        if np.median(result.log.run_lengths) < SHORT_RUN:
            cause = "Runs this short cannot tell longer memory from differences between runs."
            return "No.", f"Older states help to predict the next. {cause} {evidence}"
        return (
            "Not when the runs are pooled.",
            "No memory beyond one step was found within a run. The past helps because it shows "
            f"which kind of run this is. {evidence}",
        )
    if any(test.enough_data for test in result.order_tests[order:]):
        evidence += " Looking further back showed no clear gain."
    if result.drift.p is not None and result.drift.p <= 0.01:
        detail = f"The last {order} states help to predict the next, but drift alone can do that."
        return "Not as one unchanging chain.", f"{detail} {evidence}"
    subject = "the bins remember" if "bins" in result.settings else "it remembers"
    return f"No: {subject} at least {order} steps.", evidence


def _policy(result: Statistics) -> Finding | None:
    test = result.states_only_test
    if test is None:
        return None
    question, evidence = "Does the policy add memory?", f"p = {test.p_calibrated:.2g}"
    if test.p_calibrated > 0.05:
        answer = "None was found." if test.enough_data else CANNOT_TELL
        return Finding(question, answer, f"The states alone pass the order test ({evidence}).")
    detail = f"The states alone fail the order test ({evidence})"
    if result.order not in (0, 1) or result.order_test.p_calibrated <= 0.05:
        return Finding(question, CANNOT_TELL, f"{detail}, but the environment may be the cause.")
    detail += (
        ", and pass it given the actions: the policy changes, differs between runs, or depends on "
        "its past."
    )
    return Finding(question, "Yes." if test.raises_order else "Probably.", detail)


def _runs(result: Statistics) -> Finding:
    question, test, parts = "Do all runs behave alike?", result.sharing, result.components
    if test is None:
        detail = "One run can never show that other runs would end elsewhere."
        return Finding(question, CANNOT_TELL, detail)
    if test.p is None:
        return Finding(question, CANNOT_TELL, "The runs are too short to compare.")
    evidence = f"Test that they share their transition probabilities: p = {test.p:.2g}."
    if not test.differ:
        settled = [part for part in parts if part.settled]
        if len(settled) < 2:
            return Finding(question, "Yes, as far as tested.", evidence)
        detail = (
            f"One Markov chain leads them into different closed classes ({_sizes(settled)} runs)."
        )
        if waiting := sum(len(part.groups) for part in parts if not part.settled):
            detail += f" {counted(waiting, 'more run')} reached no class."
        answer = f"No: they end in {len(settled)} different places."
        return Finding(question, answer, f"{detail} {evidence}")
    no = "No" if test.clearly_differ else "Probably not"
    if len(parts) == 1:
        return Finding(question, f"{no}.", f"The evidence is weak, and shows no groups. {evidence}")
    if not parts:
        detail = (
            "They vary along a continuum, or form groups too close to separate. A chain fitted to "
            f"all runs describes no single one. {evidence}"
        )
        return Finding(question, f"{no}, and they form no clear groups.", detail)
    spread = " Runs still differ within a component." if result.spread else ""
    detail = f"The components hold {_sizes(parts)} runs.{spread} One fitted chain blends them."
    detail += f" {evidence}"
    return Finding(question, f"{no}: they fall into {len(parts)} components.", detail)


def _sizes(parts: Sequence[Component]) -> str:
    return first_few([f"{len(part.groups):,}" for part in parts], 12)


def _drift(result: Statistics) -> Finding:
    question, p = "Does it drift?", result.drift.p
    if p is None:
        return Finding(question, CANNOT_TELL, "The runs are too short to compare early with late.")
    if p > 0.05:
        evidence = f"Test that the transition probabilities stay the same: p = {p:.2g}."
        if passing := transient_share(result.log, result.first_order.chain):
            detail = f"{passing:.0%} of the rows are in states that the log then leaves for good."
            if leaves_for_good(result.log, result.first_order.chain):
                return Finding(question, "Yes, through transient states.", f"{detail} {evidence}")
            detail += " So few moves cannot tell a lasting change from a long stay."
            return Finding(question, CANNOT_TELL, f"{detail} {evidence}")
        return Finding(question, "No drift was found.", evidence)
    shares = result.drift.shares
    state = int(np.argmax(np.ptp(shares, axis=0)))
    when = "from episode to episode" if result.drift.across_episodes else "along the runs"
    detail = (
        f"The transition probabilities change {when} (p = {p:.2g}). The share of "
        f"{result.log.labels[state]!r} moves most, between {shares[:, state].min():.0%} and "
        f"{shares[:, state].max():.0%}."
    )
    if not result.drift.across_episodes:
        scale = about_steps(max(2, np.median(result.log.run_lengths) / BLOCKS))
        detail += f" Hidden memory on a time scale of more than {scale} can look the same."
    return Finding(question, "Yes." if p <= 0.01 else "Probably.", detail)


def about_steps(steps: float) -> str:
    return f"about {counted(max(1, round(float(f'{steps:.2g}'))), 'step')}"


def _classes(result: Statistics) -> Finding:
    question, chain = "Where does the fitted Markov chain settle?", result.mimic.chain
    if result.log.transitions < LEAST_STEPS or not chain.classes:
        detail = (
            f"{counted(result.log.transitions, 'transition')} cannot show which sets are closed."
        )
        return Finding(question, CANNOT_TELL, detail)
    answer = "In one closed class."
    if len(chain.classes) > 1:
        answer = f"In one of {len(chain.classes):,} closed classes, for good."
    sentences = [_class_text(chain, closed) for closed in chain.classes[:3]]
    if len(chain.transient):
        sentences.append(f"Transient: {as_set(chain.names(chain.transient))}.")
    sentences += [
        f"{as_set(chain.names(members))} is nearly closed: a visit lasts {stay:,.0f} steps "
        "on average."
        for members, stay in sorted(chain.nearly_closed, key=lambda item: -item[1])[:3]
    ]
    if (len(chain.classes) > 1 or len(chain.transient)) and result.log.endings is None:
        seen = min(int(result.mimic.counts[closed.members].sum()) for closed in chain.classes)
        if seen >= THIN_CLASS:  # with fewer there is a caution
            sentences.append(
                f"A way out of a class could have gone unseen if it is taken less than once in "
                f"{seen // 3:,} steps."
            )
    return Finding(question, answer, " ".join(sentences))


def _class_text(chain: Chain, closed: ClosedClass) -> str:
    names = as_set(chain.names(closed.members))
    if len(closed.members) == 1:
        return f"{names} is absorbing."
    distribution = ", ".join(f"{share:.3g}" for share in closed.stationary)
    pace = (
        f"period {closed.period}"
        if closed.period > 1
        else f"spectral gap {closed.spectral_gap:.3g}"
    )
    shares = f"long-run shares ({distribution}) and " if len(closed.members) <= 6 else ""
    return f"{names} has {shares}{pace}."


def _error_bars(result: Statistics) -> Finding:
    question = "How wide is the error bar of a mean?"
    if not result.error_bars:
        return Finding(question, CANNOT_TELL, "There are too few rows, or nothing varies.")
    bar = result.error_bars[0]
    if result.log.values is None:
        bar = max(result.error_bars, key=lambda bar: bar.times_independent)
    interval = f"{bar.mean:.4g}, with 95% interval {bar.low:.4g} to {bar.high:.4g}"
    if np.isnan(bar.low):
        detail = f"The {bar.quantity} changes too slowly for a log of this length; log more steps."
        return Finding(question, CANNOT_TELL, detail)
    if bar.df < LEAST_DF:
        detail = f"So few runs give only a rough spread. The {bar.quantity} is {interval}."
        return Finding(question, CANNOT_TELL, detail)
    answer = f"{bar.times_independent:.3g} times what independence says"
    if np.isfinite(bar.times_mimic):
        answer += f", and {bar.times_mimic:.3g} times what a Markov chain says"
    source = "the spread between runs" if bar.unit == "run" else "the long-run variance"
    widest = "" if result.log.values is not None else ", the most affected"
    detail = f"That is for the {bar.quantity}{widest}: {interval}, from {source}."
    method = ""
    if bar.unit == "step":
        method = (
            "The interval also allows for memory too faint to detect, on time scales up to "
            f"{about_steps(len(result.log.states) / SLOW_SHARE)}. Slower memory would need a "
            "wider one."
        )
    return Finding(question, f"{answer}.", detail, method=method)


def cautions(result: Statistics) -> list[str]:
    notes, mimic = list(result.log.cautions), result.mimic
    chain = mimic.chain
    if result.log.missing:
        notes.append(f"{counted(result.log.missing, 'missing value')} broke the sequence.")
        if result.log.missing > len(result.log.states) / 10 and "time" not in result.settings:
            notes[-1] += " If one step is spread over several rows, pass its column as --time."
    if result.log.unseen:
        notes.append(f"Never seen, and so not in the fitted chain: {as_set(result.log.unseen)}.")
    if len(chain.unresolved):
        notes.append(
            f"{as_set(chain.names(chain.unresolved))} led only to the end of a run or to a missing "
            "value, so what follows is unknown, and the classes leave it out. Pass --done if runs "
            "truly end there."
        )
    thin = [c.members for c in chain.classes if 0 < mimic.counts[c.members].sum() < THIN_CLASS]
    if thin and result.log.transitions >= LEAST_STEPS:
        notes.append(
            f"Fewer than {THIN_CLASS} steps show that {as_set(chain.names(thin[0]))} is closed. "
            "More data may show a way out."
        )
    if result.drift.p is not None and result.drift.p <= 0.05:
        notes.append(
            "Drift can pass for memory in the order test. Long-run shares and error bars assume "
            "that nothing drifts, so read them as averages over this log."
        )
    if (result.order or 0) > mimic.order and not (result.sharing and result.sharing.differ):
        notes.append(
            f"The fitted chain, of order {mimic.order}, has the right long-run shares, but not the "
            "right error bars, mixing time, or mean of anything that reads more than "
            f"{mimic.order + 1} consecutive states. Pass --order {result.order} for one that "
            "remembers more."
        )
    return notes
