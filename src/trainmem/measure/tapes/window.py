"""Which updates are recorded. This imports no torch."""

from trainmem.errors import InputError, check_count
from trainmem.report.text import counted

USUAL_UPDATES = 32
MOST_UPDATES = 10_000  # their batches are held in memory


def sizes_for(question: str) -> tuple[int, int]:
    """The usual number of updates, and the least: one each for A, A′ and B, or a spike's course."""
    return (64, 8) if question == "spike" else (USUAL_UPDATES, 3)


def probe_size(updates: int) -> tuple[int, int]:
    """The probe is so many further updates, or fewer if they have so many passes."""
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
