"""The vocabulary: what can carry history, and how one value of a state is named."""

from collections.abc import Iterable
from typing import NamedTuple

from trainmem.errors import check_choice

# Not a value but a connection: which tensors an optimizer holds, a tie, `requires_grad`.
WIRING = "wiring"


class Carrier(NamedTuple):
    """What holds for all values of one carrier. Ask this table, and keep no list of names."""

    causal_place: int  # of several that differ in one update, the lowest is the likeliest cause
    trial_place: int  # the audit puts the lowest back first
    is_per_rank: bool = False  # each rank has its own, and not a copy or a shard of one
    rests: bool = False  # only an update changes it, and no forward pass or loader does
    is_input: bool = False  # an update reads it before it computes anything
    is_saved: bool = False  # the usual state_dicts hold it
    is_learned: bool = False  # it is saved, and comes from the data, so rounding noise reaches it
    in_model: bool = False  # it is a module's tensors, or a copy of them
    in_optimizer: bool = False  # an optimizer holds it, and may overwrite it in a step
    feeds_step: bool = False  # an optimizer's step computes with its tensors
    moves_in_evaluation: bool = False
    moves_beside_a_save: bool = False  # rightly, among the very lines that save


_LEARNED = {"is_saved": True, "is_learned": True}
# In the order in which every result lists them.
TABLE = {
    "weights": Carrier(5, 1, rests=True, in_model=True, feeds_step=True, **_LEARNED),
    "buffers": Carrier(6, 6, is_per_rank=True, in_model=True, moves_in_evaluation=True, **_LEARNED),
    "gradients": Carrier(7, 5, is_per_rank=True, rests=True, feeds_step=True),
    "optimizer": Carrier(8, 2, rests=True, in_optimizer=True, feeds_step=True, **_LEARNED),
    "schedule": Carrier(
        3, 3, rests=True, is_input=True, is_saved=True, in_optimizer=True, moves_beside_a_save=True
    ),
    "scaler": Carrier(4, 4, rests=True, moves_beside_a_save=True, **_LEARNED),
    "average": Carrier(9, 8, rests=True, in_model=True, **_LEARNED),
    "rng": Carrier(2, 7, is_per_rank=True, is_input=True, moves_in_evaluation=True),
    "data": Carrier(1, 10, is_per_rank=True, is_input=True, moves_beside_a_save=True),
    WIRING: Carrier(0, 0, rests=True, is_input=True),
    "other": Carrier(10, 9, is_per_rank=True),
}
ORDER = tuple(TABLE)
CARRIERS = tuple(name for name in ORDER if name != WIRING)  # those that hold values
# Each of these can cause those after it.
INPUTS = tuple(name for name in reversed(ORDER) if TABLE[name].is_input)


class Key(NamedTuple):
    """One value of a state, such as ("optimizer", "opt", "0.weight", "exp_avg")."""

    carrier: str
    owner: str  # the name of the live object
    name: str = ""  # a parameter, buffer, group or entry of that object
    slot: str = ""

    @property
    def path(self) -> str:
        return ".".join(part for part in self[1:] if part)

    @property
    def selectors(self) -> set[str]:
        """Every way to select this value: by its carrier, or by "carrier.slot"."""
        parts = (self.slot or self.name.rpartition(".")[2], self.owner)
        return {self.carrier} | {f"{self.carrier}.{part}" for part in parts if part}


def as_selectors(given: str | Iterable[str]) -> tuple[str, ...]:
    """Check the carriers' names. Slots are only known once there is a state."""
    selectors = (given,) if isinstance(given, str) else tuple(given)
    for selector in selectors:
        check_choice("carrier", str(selector).partition(".")[0], CARRIERS)
    return selectors


def select(keys: Iterable[Key], selectors: str | Iterable[str]) -> list[Key]:
    wanted = set(as_selectors(selectors))
    if not any("." in selector for selector in wanted):
        return [key for key in keys if key.carrier in wanted]
    return [key for key in keys if key.selectors & wanted]


def check_slots(keys: Iterable[Key], selectors: str | Iterable[str]) -> None:
    """Refuse a slot that the state does not have, which would silently select nothing."""
    known = {selector for key in keys for selector in key.selectors}
    for selector in as_selectors(selectors):
        carrier, dot, _ = selector.partition(".")
        if dot:
            slots = sorted(name for name in known if name.startswith(f"{carrier}."))
            check_choice("slot", selector, [carrier, *slots])
