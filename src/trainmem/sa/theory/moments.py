"""The mean and covariance of a linear iteration, from plain arrays."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

MOST_UNKNOWNS = 2500  # in the exact system, which is solved densely


@dataclass(frozen=True)
class Linear:
    """In state i of a chain, h = drifts[i] + slopes[i]·x, plus independent noise."""

    matrix: np.ndarray
    shares: np.ndarray  # the chain's stationary distribution
    drifts: np.ndarray
    slopes: np.ndarray
    noise: np.ndarray  # its covariance

    @classmethod
    def averaged(cls, slope: np.ndarray, noise: np.ndarray) -> "Linear":
        return cls(np.ones((1, 1)), np.ones(1), np.zeros((1, len(slope))), slope[None], noise)


def solvable(states: int, width: int, momentum: float) -> bool:
    return states == 1 or states * (width * (2 if momentum else 1)) ** 2 <= MOST_UNKNOWNS


def stationary_moments(
    system: Linear, step: float, momentum: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """The exact mean and covariance of x for a constant step, or None if they grow for ever.

    With y = (x, velocity), a step in state i is y ← F[i]·y + g[i] + noise. So the moments of y,
    taken state by state, solve two linear systems.
    """
    count, width = system.drifts.shape
    push, carry = np.array([[step], [1.0]]), np.array([[1.0, step * momentum], [0, momentum]])
    if not momentum:
        push, carry = push[:1], carry[:1, :1]
    push, carry = np.kron(push, np.eye(width)), np.kron(carry, np.eye(width))
    size = len(carry)
    maps, offsets = carry + push @ system.slopes @ np.eye(width, size), system.drifts @ push.T
    second_moments = offsets[:, :, None] * offsets[:, None] + push @ system.noise @ push.T
    try:
        first = _balance(system.matrix, maps, (system.shares[:, None] * offsets)[None])[0]
        cross = np.einsum("iab,ib,ic->iac", maps, first, offsets)
        added = cross + cross.transpose(0, 2, 1) + system.shares[:, None, None] * second_moments
        # The iteration is stable in mean square if a positive input gives a positive solution.
        inputs = np.array([added, np.broadcast_to(np.eye(size), added.shape)])
        if count == 1:
            second, probe = (linalg.solve_discrete_lyapunov(maps[0], x[0])[None] for x in inputs)
        else:
            squares = np.array([np.kron(linear_map, linear_map) for linear_map in maps])
            solved = _balance(system.matrix, squares, inputs.reshape(2, count, -1))
            second, probe = solved.reshape(inputs.shape)
        if not np.linalg.eigvalsh(probe).min() > 0:
            return None
    except np.linalg.LinAlgError:
        return None
    mean = first.sum(axis=0)[:width]
    return mean, semidefinite(second.sum(axis=0)[:width, :width] - np.outer(mean, mean))


def _balance(matrix: np.ndarray, maps: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Solve m[j] = Σ matrix[i, j]·(maps[i]·m[i] + input[i]), for each of several inputs."""
    size = inputs[0].size
    flow = np.einsum("ij,iab->jaib", matrix, maps).reshape(size, size)
    arriving = (matrix.T @ inputs).reshape(-1, size)
    return np.linalg.solve(np.eye(size) - flow, arriving.T).T.reshape(inputs.shape)


def final_covariance(
    slope: np.ndarray, noise: np.ndarray, sums: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """The covariance after stretches of small steps, each with a sum and a typical step size.

    In each stretch it relaxes towards level·Σ, where slope·Σ + Σ·slopeᵀ + noise = 0.
    """
    resting = linalg.solve_continuous_lyapunov(slope, -noise)
    covariance = np.zeros_like(resting)
    for decay, level in zip(linalg.expm(sums[:, None, None] * slope), levels, strict=True):
        covariance = level * resting + decay @ (covariance - level * resting) @ decay.T
    return semidefinite(covariance)


def semidefinite(matrix: np.ndarray) -> np.ndarray:
    """Without the negative variances that rounding or sampling can leave."""
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return (vectors * np.maximum(values, 0)) @ vectors.T
