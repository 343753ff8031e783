"""Reinforcement learning that sees only features of the state, so that its noise is not Markov."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np
from scipy import integrate, optimize, special

from trainmem.errors import InputError
from trainmem.sa.noise.source import (
    Noise,
    Point,
    check_range,
    floats,
    pick,
    probabilities,
    start_shares,
)
from trainmem.sa.results import ApproximationResult, Figures, Rows
from trainmem.sa.simulation.iteration import simulate
from trainmem.sa.simulation.result import Simulation
from trainmem.sa.simulation.schedules import Schedule
from trainmem.sa.theory.frozen import long_run_shares
from trainmem.streams.chain import communicating_sets, normalised

SCHEDULE = Schedule(5, 0.7, 10)


@dataclass(frozen=True)
class _Process:
    transitions: np.ndarray  # [state, action, next state]
    rewards: np.ndarray  # [state, action]
    features: np.ndarray

    @property
    def shows(self) -> np.ndarray:
        return np.eye(self.features.max() + 1)[self.features]

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.features.max()) + 1, self.rewards.shape[1]

    def occupancy(self, policy: np.ndarray) -> np.ndarray:
        """The long-run share of each state and action, under a policy on features."""
        matrix = np.einsum("sa,sat->st", policy[self.features], self.transitions)
        if len(communicating_sets(matrix, closed=True)) > 1:
            raise InputError(
                "Under this policy the process has several closed classes, so what is learned "
                "depends on the start; pass one class at a time."
            )
        return (
            long_run_shares(matrix, start_shares(None, (len(matrix),)))[:, None]
            * policy[self.features]
        )

    def mimic(self, policy: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The decision process on features with the same transitions: shares, moves, rewards."""
        weights = self.occupancy(policy)
        shares = self.shows.T @ weights
        if not (shares > 0).all():
            raise InputError("Some feature or action is never visited in the long run; remove it.")
        moves = np.einsum(
            "sf,sa,sat,tg->fag", self.shows, weights, self.transitions, self.shows, optimize=True
        )
        return shares, normalised(moves), self.shows.T @ (weights * self.rewards) / shares

    def noise(self, policy: np.ndarray | None) -> Noise:
        """Z is (feature, action, reward, next feature). With no policy, x holds its logits."""
        size, actions = self.rewards.shape
        state, action, following = np.unravel_index(
            np.arange(self.transitions.size), (size, actions, size)
        )
        parts = self.features[state], action, self.rewards[state, action], self.features[following]
        fixed = np.zeros((0, actions)) if policy is None else policy
        table = self.transitions, self.features, fixed
        return Noise("decision process", _start, _step, table, np.column_stack(parts), actions + 1)


def _start(x: Any, run: int, memory: Any, table: Any, user: Any, rng: Any) -> int:
    transitions, features, policy = table
    state, actions = int(rng.random() * len(features)), transitions.shape[1]
    action = (
        pick(policy[features[state]], rng.random()) if len(policy) else int(rng.random() * actions)
    )
    following = pick(transitions[state, action], rng.random())
    return (state * actions + action) * len(features) + following


def _step(code: int, x: Any, n: int, memory: Any, table: Any, user: Any, rng: Any) -> int:
    transitions, features, policy = table
    state, actions = code % len(features), transitions.shape[1]
    for a in range(actions):
        memory[a] = (
            policy[features[state], a] if len(policy) else np.exp(x[features[state] * actions + a])
        )
    action = pick(memory[:actions], rng.random())
    following = pick(transitions[state, action], rng.random())
    return (state * actions + action) * len(features) + following


def _process(transitions: Any, rewards: Any, features: Any) -> _Process:
    moves, gains, shown = (
        probabilities(transitions, "transitions"),
        floats(rewards, "rewards"),
        floats(features, "features"),
    )
    moves = moves[:, None] if moves.ndim == 2 else moves
    gains = (
        np.repeat(gains[:, None], moves.shape[1], axis=1)
        if gains.ndim == 1 and moves.ndim == 3
        else gains
    )
    if moves.ndim != 3 or moves.shape != (*gains.shape, len(moves)) or shown.shape != (len(moves),):
        raise InputError(
            "Pass transitions[state, action, next state], rewards[state, action] and one feature "
            "for each state."
        )
    if not np.array_equal(np.unique(shown), np.arange(len(np.unique(shown)))):
        raise InputError("features must be numbered 0, 1, ... with none left out.")
    return _Process(moves, gains, shown.astype(np.int64))


@dataclass(frozen=True, repr=False, eq=False)
class Learned(ApproximationResult):
    """`observed` (the mean over runs) and `predicted` by feature and action; `true` beside them.

    For Q-learning these are values, and `true` is by state. For a policy gradient they are action
    probabilities, and `true` is the best policy on features that was found.
    """

    title = "Learning on aggregated states"
    quantity: str
    observed: np.ndarray
    predicted: np.ndarray
    true: np.ndarray
    features: np.ndarray  # of each row of `true`
    row_name: str
    detail: str
    simulation: Simulation
    cautions: list[str]

    def _statements(self) -> list[tuple[str, str, str]]:
        question = f"Where do the {self.quantity} end?"
        if self.simulation.diverged.all():
            return [(question, self.simulation.summary(), self.detail)]
        near = np.abs(self.observed - self.predicted).max()
        far = np.abs(self.observed[self.features] - self.true).max()
        answer = f"Within {near:.2g} of the mimic's prediction, and up to {far:.2g} from the truth."
        return [(question, answer, f"That is for the mean over the runs. {self.detail}")]

    def _rows(self) -> Rows:
        return [
            {self.row_name: row, "feature": int(feature), "action": action}
            | {
                "observed": self.observed[feature, action],
                "predicted": self.predicted[feature, action],
            }
            | {"true": self.true[row, action]}
            for row, feature in enumerate(self.features)
            for action in range(self.true.shape[1])
        ]

    def _numbers(self) -> dict[str, Any]:
        return {name: getattr(self, name).tolist() for name in ("observed", "predicted", "true")}

    def _figures(self) -> Figures:
        from trainmem.sa.plots import bars

        rows = self._rows()[:16]
        labels = [f"{self.row_name} {row[self.row_name]}, action {row['action']}" for row in rows]
        series = {name: [row[name] for row in rows] for name in ("observed", "predicted", "true")}
        return [(bars(labels, series, "What is learned", self.quantity), "Predicted by the mimic.")]


def _optimal_values(moves: np.ndarray, rewards: np.ndarray, discount: float) -> np.ndarray:
    """Q*, by policy iteration."""
    states, choice = np.arange(len(moves)), rewards.argmax(axis=1)
    while True:
        flow = np.eye(len(moves)) - discount * moves[states, choice]
        q = rewards + discount * moves @ np.linalg.solve(flow, rewards[states, choice])
        if np.allclose(q[states, choice], q.max(axis=1), rtol=1e-11, atol=1e-11):
            return q
        choice = q.argmax(axis=1)


def _mean(ends: np.ndarray) -> np.ndarray:
    return ends.mean(axis=0) if len(ends) else np.full(ends.shape[1:], np.nan)


def _for_simulate(arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in arguments.items() if name in signature(simulate).parameters
    }


def q_learning(
    transitions: Any,
    rewards: Any,
    features: Any,
    *,
    discount: float,
    policy: Any = None,
    steps: int = 100_000,
    runs: int = 20,
    schedule: Any = SCHEDULE,
    momentum: float = 0.0,
    martingale: Any = 0.0,
    bounds: Any = None,
    project: Callable[[Point], Point] | None = None,
    keep: Any = 200,
    diverge_at: float = 1e12,
    seed: int = 0,
    threads: int | None = None,
    compile: bool = True,
) -> Learned:
    """Run Q-learning that sees only a feature of each state.

    It converges to the optimal values of the Markov mimic, and not to the true ones.

    Args:
        transitions: The probabilities `[state, action, next state]`, or a matrix for one action.
        rewards: The reward for each state, or for each state and action.
        features: The number, from 0, that the learner sees in place of each state.
        discount: The discount factor, below 1.
        policy: The probabilities `[feature, action]` with which it acts. Uniform by default.
        steps, runs, schedule, momentum, martingale, bounds, project, keep, diverge_at, seed: As for
            `simulate`.
        threads, compile: As for `simulate`.

    Returns:
        A result with the `observed` and `predicted` values by feature, and the `true` ones by
            state.

    Example:
        >>> from trainmem import sa
        >>> cycle, seen = [[0, 1, 0], [0, 0, 1], [1, 0, 0]], [0, 0, 1]
        >>> learned = sa.q_learning(cycle, [0, 0, 1], seen, discount=0.5, steps=50, compile=False)
        >>> learned.predicted.round(2).tolist()
        [[0.4], [1.2]]
    """
    options = _for_simulate(locals())
    process, discount = (
        _process(transitions, rewards, features),
        check_range("discount", discount, 0, 1 - 1e-9),
    )
    count, actions = process.shape
    policy = (
        np.full(process.shape, 1 / actions) if policy is None else probabilities(policy, "policy")
    )
    if policy.shape != process.shape:
        raise InputError(
            f"policy must have shape {process.shape}: a distribution for each feature."
        )
    predicted = _optimal_values(*process.mimic(policy)[1:], discount)
    true = _optimal_values(process.transitions, process.rewards, discount)

    def h(q: np.ndarray, z: np.ndarray) -> np.ndarray:
        cell, ahead = int(z[0]) * actions + int(z[1]), int(z[3]) * actions
        change = np.zeros(len(q))
        change[cell] = z[2] + discount * q[ahead : ahead + actions].max() - q[cell]
        return change

    ran = simulate(h, process.noise(policy), np.zeros(count * actions), **options)
    observed = _mean(ran.final[~ran.diverged]).reshape(process.shape)
    detail = "The mimic is the decision process on features that the behaviour policy induces."
    return Learned(
        "values", observed, predicted, true, process.features, "state", detail, ran, ran.cautions
    )


def policy_gradient(
    transitions: Any,
    rewards: Any,
    features: Any,
    *,
    penalty: float = 0.1,
    steps: int = 100_000,
    runs: int = 20,
    schedule: Any = SCHEDULE,
    momentum: float = 0.0,
    martingale: Any = 0.0,
    bounds: Any = None,
    project: Callable[[Point], Point] | None = None,
    keep: Any = 200,
    diverge_at: float = 1e12,
    seed: int = 0,
    threads: int | None = None,
    compile: bool = True,
) -> Learned:
    """Run an actor–critic that sees only a feature of each state.

    Its critic learns the Markov mimic's values, so it stops where the mimic's gradient vanishes,
    and not where the true one does.

    Args:
        transitions: The probabilities `[state, action, next state]`, or a matrix for one action.
        rewards: The reward for each state, or for each state and action.
        features: The number, from 0, that the learner sees in place of each state.
        penalty: It maximises the mean reward less penalty·|θ|²/2, for softmax logits θ.
        steps, runs, schedule, momentum, martingale, bounds, project, keep, diverge_at, seed: As for
            `simulate`.
        threads, compile: As for `simulate`.

    Returns:
        A result with the `observed` and `predicted` action probabilities, and as `true` the best
            policy on features that was found.

    Example:
        >>> from trainmem import sa
        >>> bandit = [[[1.0], [1.0]]]  # one state and two actions, of which the second pays
        >>> learned = sa.policy_gradient(bandit, [[0, 1]], [0], steps=50, runs=2, compile=False)
        >>> learned.predicted.round(2).tolist()
        [[0.12, 0.88]]
    """
    options = _for_simulate(locals())
    process, penalty = (
        _process(transitions, rewards, features),
        check_range("penalty", penalty, 1e-6, 1e6),
    )
    count, actions = process.shape
    size = count * actions

    def policy(theta: np.ndarray) -> np.ndarray:
        return special.softmax(theta.reshape(*theta.shape[:-1], count, actions), axis=-1)

    def reward(theta: np.ndarray) -> float:
        return float((process.occupancy(policy(theta)) * process.rewards).sum())

    def mimic_slope(theta: np.ndarray) -> np.ndarray:
        chances = policy(theta)
        shares, moves, gains = process.mimic(chances)
        flow = np.eye(count) - np.einsum("fa,fag->fg", chances, moves) + np.eye(count)[0]
        q = gains + moves @ np.linalg.solve(flow, (chances * gains).sum(axis=1))
        return (shares * (q - (chances * q).sum(axis=1, keepdims=True))).ravel() - penalty * theta

    def h(x: np.ndarray, z: np.ndarray) -> np.ndarray:
        """x holds θ, then the critic's values. The first value also stands for the mean reward."""
        feature, change = int(z[0]), -penalty * x
        error = z[2] - x[size] + x[size + int(z[3])] - x[size + feature]
        odds = np.exp(x[feature * actions : (feature + 1) * actions])
        for action in range(actions):
            change[feature * actions + action] += error * (
                (action == z[1]) - odds[action] / odds.sum()
            )
        for other in range(count):
            change[size + other] = error * (other == feature)
        return change

    mimic_slope(np.zeros(size))
    ran = simulate(h, process.noise(None), np.zeros(size + count), **options)
    ends = ran.final[~ran.diverged, :size]
    flow = integrate.solve_ivp(
        lambda t, theta: mimic_slope(theta),
        (0, 200 / penalty),
        np.zeros(size),
        "LSODA",
        rtol=1e-9,
        atol=1e-11,
    )
    settled = flow.y[:, -1]
    best = min(
        (
            optimize.minimize(lambda t: penalty * t @ t / 2 - reward(t), start, tol=1e-9)
            for start in (settled, -settled, 0 * settled)
        ),
        key=lambda solution: solution.fun,
    ).x
    detail = (
        f"The predicted policy earns {reward(settled):.4g} a step. One that follows the true "
        f"gradient earns {reward(best):.4g}."
    )
    tables = _mean(policy(ends)), policy(settled), policy(best)
    return Learned(
        "action probabilities", *tables, np.arange(count), "feature", detail, ran, ran.cautions
    )
