"""Where discovery stops, and what it says of the values that it leaves out. It imports no torch."""

from dataclasses import dataclass
from typing import Literal

# A trainer reaches its optimizers' state in about six steps, and a whole library soon after.
MOST_STEPS = 10
MOST_OBJECTS = 50_000  # about a second of walking
MOST_LIGHT_OBJECTS = 10_000  # in a real job
MOST_ENTRIES = 256  # of a container of objects; one with more holds rows of data
MOST_LEAVES = 200_000  # of one plain value; a longer one is taken for a data set
FEW_LEAVES = 4096  # in a real job, a value with more is only sampled
MOST_BYTES = 256 * 2**20  # of one variable, for the same reason
LEAST_ID = 2**32  # a larger whole number as a dict's key is taken for an object's address

Reason = Literal["too deep", "too many objects", "too long", "too large", "iterator", "opaque"]


@dataclass(frozen=True)
class PassedOver:
    path: str
    reason: Reason
    type_name: str
    users: bool  # held by the user's code, and not inside a library
