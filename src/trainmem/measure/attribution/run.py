"""Where the memory lives: Shapley shares of the distance after B, over the carriers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainmem.errors import InputError, check_choice, check_count
from trainmem.measure.attribution.result import AttributionResult
from trainmem.measure.conditions import label
from trainmem.measure.runner.driver import Seeds, Source, measure
from trainmem.measure.runner.measurement import Branches, Cost, Drawn, Histories, Measurement, Row
from trainmem.state.carriers import CARRIERS, Key
from trainmem.state.snapshot import State
from trainmem.stats import shapley

EXACT_PLAYERS, MAX_PLAYERS = 6, 64
AT_ONCE = 2  # mixed states; more would save readings of the reference, and cost memory
BLOW_UP = 3.0  # a mixed state's update, against the larger branch's

Player = tuple[str, str]  # a carrier, and a slot or layer of it or ""


def attribute(
    source: Source,
    histories: Histories,
    probe: Any,
    *,
    by: str = "carrier",
    depth: int | None = None,
    orders: int = 8,
    seeds: Seeds = None,
    repeats: int = 16,
    metrics: Sequence[str] | None = None,
    engine: str = "auto",
    out: str | Path | None = None,
) -> AttributionResult:
    """Split the distance that two histories leave into one share for each carrier.

    The worth of a set of carriers is the distance after B between branch A, and branch A with
    those carriers taken from A′. A share is a Shapley value: exact for up to 6 players that differ.

    Up to 64 players are sampled, anew for each repeat, so the intervals hold the `sampling_error`.
    One branch's `exp_avg` over the other's `exp_avg_sq` can blow up, so a split by slot is flagged
    unreliable if a mixed state moves over 3 times as far as either branch.

    Args:
        source: A function `build(seed)` that returns a trained `Learner`, or one `Learner`.
        histories: `histories(rng)` returns three lists of batches: A, A′ and B.
        probe: The held-out batches, or a `Dataset`, that predictions are compared on.
        by: "carrier"; "slot", which splits the optimizer's state; or "layer", which splits
            weights, buffers and optimizer state, and keeps each parameter's slots together.
        depth: How many parts of a module's name make a layer. By default all of them.
        orders: Orders of the players to sample in each repeat, beyond 6 players. Even.
        seeds: A count or a list; 5 by default, and 1 for one `Learner`.
        repeats: Fresh draws of the histories for each seed.
        metrics: Any of "tv", "js", "hellinger" and "rms". The first makes the headline.
        engine: "auto", "loop" or "batched".
        out: A run folder. Finished work is kept there, and the same call continues it.

    Returns:
        A result whose `summary` has each carrier's share as `mean`, and its worth `alone`.

    Example:
        >>> import torch, trainmem as tm
        >>> model = torch.nn.Linear(4, 3)
        >>> learner = tm.Learner(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
        >>> rows = torch.utils.data.TensorDataset(torch.randn(400, 4), torch.randint(3, (400,)))
        >>> histories, probe = tm.histories.rows(rows), [torch.randn(32, 4)]
        >>> tm.attribute(learner, histories, probe, repeats=2).summary["carrier"].unique().tolist()
        ['weights', 'buffers', 'optimizer']
    """
    measurement = Attribution(histories, by=by, depth=depth, orders=orders)
    return measure(
        AttributionResult,
        measurement,
        source,
        probe,
        seeds=seeds,
        repeats=repeats,
        engine=engine,
        out=out,
        metrics=metrics,
    )


class Attribution(Measurement):
    name = "attribute"

    def __init__(
        self,
        histories: Histories,
        *,
        by: str = "carrier",
        depth: int | None = None,
        orders: int = 8,
        networks: Sequence[str] = (),
    ) -> None:
        """`networks` are the model's children, if each is a network of the user's own."""
        self.networks = networks
        check_choice("split", by, ("carrier", "slot", "layer"))
        check_count("depth", 1 if depth is None else depth)
        check_count("orders", orders, 4)
        if orders % 2:
            raise InputError("orders must be even, as each order is paired with its reverse.")
        self.histories, self.by, self.depth, self.orders = histories, by, depth, orders

    def settings(self) -> dict[str, Any]:
        return {"by": self.by, "depth": self.depth, "orders": self.orders}

    def cost(self, drawn: Drawn, trained: State) -> Cost:
        changing = {self._player(key) for key in trained if key.carrier in _USUALLY_DIFFER}
        players = len(changing)
        mixes = 2**players if players <= EXACT_PLAYERS else self.orders * players + players
        steps = len(drawn["a"]) + len(drawn["a_prime"]) + mixes * len(drawn["b"])
        return Cost(steps, probes=mixes + mixes // AT_ONCE, states=4 + AT_ONCE)

    def _player(self, key: Key) -> Player:
        if self.by == "slot" and key.carrier == "optimizer":
            return key.carrier, key.slot
        if self.by == "layer" and key.carrier in _USUALLY_DIFFER and key.name:
            layer = key.name.split(".")[:-1] or [key.name]
            return key.carrier, ".".join(layer[: self.depth])
        named = (name for name in self.networks if key.name.startswith(f"{name}."))
        return label(key), next(named, "") if key.carrier in _USUALLY_DIFFER else ""

    def rows(self, run: Branches) -> list[Row]:
        a, a_prime = run.diverge()
        players: dict[Player, list[Key]] = {}
        for key in a.differences(a_prime):
            if key.carrier in CARRIERS:
                players.setdefault(self._player(key), []).append(key)
        if len(players) > MAX_PLAYERS:
            raise InputError(
                f"{len(players)} parts differ, and at most {MAX_PLAYERS} can be told apart; pass "
                "depth= to merge layers (with depth=2, a.b.c.weight belongs to a.b)."
            )
        game = _Game(run, a, a_prime, list(players.values()))
        shares = game.exact() if len(players) <= EXACT_PLAYERS else game.sampled(self.orders)
        shown = {self._player(key): None for key in (*a, *a_prime) if _worth_listing(key)}
        if self.by == "carrier" and not self.networks:
            shown = {("weights", ""): None, ("buffers", ""): None, ("optimizer", ""): None, **shown}
        order = sorted({**shown, **players}, key=lambda p: CARRIERS.index(p[0].partition(".")[0]))
        rows: list[Row] = []
        for metric, (share, error, alone, total) in shares.items():
            for player in order:
                index = list(players).index(player) if player in players else None
                figures = {"share": share, "alone": alone, "sampling_error": error}
                rows.append(
                    {
                        **{"carrier": player[0], "part": player[1], "metric": metric},
                        **{n: 0 * total if index is None else v[index] for n, v in figures.items()},
                        **{"d2": total, "differs": index is not None},
                        "unreliable": game.blew_up,
                        "stalled": game.stalled,
                    }
                )
        return rows


_USUALLY_DIFFER = ("weights", "buffers", "optimizer")


def _worth_listing(key: Key) -> bool:
    """Carriers that get a row also when the branches agree on them."""
    own_object = key.carrier == "other" and key.owner != "model" and key.owner != "parameters"
    return key.carrier in (*_USUALLY_DIFFER, "average", "scaler", "data") or own_object


Shares = dict[str, tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]


class _Game:
    """Arrays end in the replica axis. Shares come as (share, error, alone, total) by metric."""

    def __init__(self, run: Branches, a: State, a_prime: State, players: list[list[Key]]) -> None:
        self.run, self.a, self.a_prime, self.players = run, a, a_prime, players
        self.replicas = len(run.repeats)
        self.reference, other = run.train([a, a_prime], "b")
        self.stalled = run.stalled([a, a_prime], [self.reference, other], "b")
        (whole,) = run.engine.compare([(self.reference, other)])
        self.usual = np.fmax(run.displacement(a, self.reference), run.displacement(a_prime, other))
        self.blew_up = np.zeros(self.replicas, dtype=bool)
        everyone = np.ones((len(players), self.replicas), dtype=bool)
        self.known = {
            everyone.tobytes(): whole,
            (~everyone).tobytes(): {metric: 0 * total for metric, total in whole.items()},
        }

    def worth(self, coalitions: np.ndarray) -> dict[str, np.ndarray]:
        """For coalitions given as (count, players, replicas) booleans."""
        new = list({c.tobytes(): c for c in coalitions if c.tobytes() not in self.known}.values())
        for start in range(0, len(new), AT_ONCE):
            self._play(new[start : start + AT_ONCE])
        figures = [self.known[coalition.tobytes()] for coalition in coalitions]
        return {metric: np.array([f[metric] for f in figures]) for metric in figures[0]}

    def _play(self, coalitions: Sequence[np.ndarray]) -> None:
        masks = [
            {k: m for keys, m in zip(self.players, c, strict=True) for k in keys}
            for c in coalitions
        ]
        mixed = [self.run.engine.mix(self.a, mask, self.a_prime) for mask in masks]
        ends = self.run.train(mixed, "b")
        distances = self.run.engine.compare([(self.reference, end) for end in ends])
        self.known.update(zip((c.tobytes() for c in coalitions), distances, strict=True))
        for before, after in zip(mixed, ends, strict=True):
            self.blew_up |= self.run.displacement(before, after) > BLOW_UP * self.usual

    def _for_all_replicas(self, coalitions: np.ndarray) -> np.ndarray:
        return np.repeat(coalitions[..., None], self.replicas, axis=-1)

    def exact(self) -> Shares:
        count = len(self.players)
        worth = self.worth(self._for_all_replicas(shapley.all_coalitions(count)))
        singles = 2 ** np.arange(count)[::-1]
        shares = {metric: shapley.exact(values) for metric, values in worth.items()}
        return {m: (shares[m], 0 * shares[m], v[singles], v[-1]) for m, v in worth.items()}

    def sampled(self, orders: int) -> Shares:
        # New orders for each repeat, so that the intervals contain the sampling error.
        count, run = len(self.players), self.run
        rngs = (np.random.default_rng([run.seed, repeat, 1]) for repeat in run.repeats)
        ranks = np.stack([shapley.sampled_ranks(count, orders // 2, rng) for rng in rngs], axis=-1)
        prefixes = ranks[:, None] < np.arange(count + 1)[None, :, None, None]
        worth = self.worth(prefixes.reshape(-1, count, self.replicas))
        alone = self.worth(self._for_all_replicas(np.eye(count, dtype=bool)))
        return {
            metric: (
                *shapley.from_orders(v.reshape(orders, count + 1, -1), ranks),
                alone[metric],
                v[-1],
            )
            for metric, v in worth.items()
        }
