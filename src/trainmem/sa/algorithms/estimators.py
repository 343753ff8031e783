"""Four ways to estimate a gradient from values alone.

Each takes `values_at`, which evaluates the function at x plus each row of an array of offsets.
"""

from collections.abc import Callable

import numpy as np

ValuesAt = Callable[[np.ndarray], np.ndarray]


def kiefer_wolfowitz(
    values_at: ValuesAt, size: int, delta: float, rng: np.random.Generator
) -> np.ndarray:
    """A central difference along each coordinate: 2d values."""
    values = values_at(delta * np.vstack([np.eye(size), -np.eye(size)]))
    return (values[:size] - values[size:]) / (2 * delta)


def spsa(values_at: ValuesAt, size: int, delta: float, rng: np.random.Generator) -> np.ndarray:
    """One central difference along a random ±1 direction: 2 values."""
    signs = np.where(rng.random(size) < 0.5, -1.0, 1.0)
    up, down = values_at(delta * np.array([signs, -signs]))
    return (up - down) / (2 * delta) * signs


def one_point(values_at: ValuesAt, size: int, delta: float, rng: np.random.Generator) -> np.ndarray:
    """Flaxman, Kalai and McMahan's (d/δ)·F(x + δu)·u, with u uniform on the sphere: 1 value."""
    direction = rng.normal(size=size)
    direction /= np.linalg.norm(direction)
    return size / delta * values_at(delta * direction[None])[0] * direction


def gradient_learning(
    values_at: ValuesAt, size: int, delta: float, rng: np.random.Generator
) -> np.ndarray:
    """A single-point variant of Mukherjee, Wu and Zhou's method: 4d + 1 values.

    g = (Σ w d dᵀ + λI)⁻¹ Σ w d (F(x + d) - F(x)), over offsets d in opposite pairs, with
    Gaussian weights w in |d|.
    """
    half = rng.normal(scale=delta / np.sqrt(size), size=(2 * size, size))
    offsets = np.vstack([half, -half])
    values = values_at(np.vstack([np.zeros(size), offsets]))
    weighted = offsets.T * np.exp(-(offsets**2).sum(axis=1) / (2 * delta**2))
    scatter = weighted @ offsets
    ridge = 1e-6 * np.trace(scatter) / size * np.eye(size)
    return np.linalg.solve(scatter + ridge, weighted @ (values[1:] - values[0]))


ESTIMATORS = {
    "spsa": spsa,
    "kiefer-wolfowitz": kiefer_wolfowitz,
    "one-point": one_point,
    "gradient-learning": gradient_learning,
}
