"""One line for each finding, said as soon as it is known."""

from collections.abc import Iterable

from trainmem.audit.outcome import AuditData
from trainmem.launch.suspect import Suspect
from trainmem.report.text import counted, first_few


def on_the_resume(audit: AuditData, suspects: Iterable[Suspect]) -> str:
    """After the first comparison, bit for bit."""
    if audit.verdict == "exact":
        return f"the resume is exact for {counted(audit.compared, 'update')}"
    line = f"the resume differs from update {audit.first_step}"
    read = (
        suspect for suspect in suspects if suspect.reach or suspect.carrier not in (None, "rng")
    )
    if paths := [suspect.path for suspect in read if suspect.standing != "harmless"]:
        line += f"; other values after the load: {first_few(paths, 4)}"
    return line


def on_the_repeat(audit: AuditData) -> str:
    if audit.verdict == "nondeterministic":
        return f"training does not repeat: two runs differ from update {audit.first_step}"
    return "training repeats bit for bit"
