"""Which updates are recorded. This imports no torch."""

from trainmem.errors import InputError, check_count
from trainmem.report.text import counted

USUAL_UPDATES, LEAST_UPDATES = 32, 3
MOST_UPDATES = 50_000  # their batches wait on disk, but their calls are held in memory
LONGEST_MEMORY = 2100  # updates: three half-lives of the usual second moment
HEAD = 48  # the first updates of a long recording, which are checked call by call
LEAST_LONG = 64  # updates, from which a probe can be taken from among them
# The questions that go to the script's end, and how often each is expected to train on that span.
# `what-if` trains once more for each change.
PASSES = {"impact": 16, "what-if": 5, "order-cost": 12, "memory-curve by part": 6}
PAST_A_SPIKE, SPIKE_PASSES = (
    300,
    8,
)  # further updates for its remedies, and about how many are tried


def sizes_for(question: str) -> tuple[int, int]:
    """The usual number of updates, and the least: one each for A, A′ and B, or a spike's course."""
    return (64, 8) if question == "spike" else (USUAL_UPDATES, LEAST_UPDATES)


def probe_size(updates: int, *, is_long: bool = False) -> tuple[int, int]:
    """The probe is so many further updates, or fewer if they have so many passes."""
    if is_long and updates >= LEAST_LONG:
        return 0, 0
    return max(8, updates // 2), max(16, updates // 2)


def check_window(at: int, updates: int, least: int = 1) -> None:
    check_count("at", at, 0)
    check_count("updates", updates, least)
    if updates > MOST_UPDATES:
        raise InputError(f"At most {MOST_UPDATES:,} updates can be recorded, not {updates:,}.")


def too_short(at: int, updates: int, made: int) -> InputError:
    if not made:
        return InputError("The script stepped no torch optimizer, so it has no update to record.")
    return InputError(
        f"The script made {counted(made, 'update')}, which is too few to record {updates} after "
        f"update {at}, and more for the probe. Updates count from the start of this run, also if "
        "it is a resume; begin earlier, or record fewer."
    )
