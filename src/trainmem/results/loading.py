"""Reading a run folder back into the result that wrote it."""

from pathlib import Path
from typing import Any

from trainmem.errors import InputError
from trainmem.results.folder import DIAGNOSTICS, MEASUREMENTS, read_data
from trainmem.results.registry import RESULTS
from trainmem.results.result import Report, checked_analysis
from trainmem.results.study import StudyResult


def load(path: str | Path, *, interval: str | None = None) -> Report:
    """Read a folder that `save`, `out=`, `trainmem run` or `trainmem demo` wrote.

    `interval` chooses another kind of interval for back-flow than the one that was saved.
    """
    manifest, tables = read_data(Path(path))
    study = manifest["measurement"] == "study"
    for own in [cell["manifest"] for cell in manifest["cells"]] if study else [manifest]:
        if own["measurement"] not in RESULTS:
            raise InputError(
                f"{path} holds a {own['measurement']!r} run; upgrade trainmem to read it."
            )
        if interval:
            _use_interval(own, interval)
    if study:
        manifest["settings"]["interval"] = interval or manifest["settings"]["interval"]
        return StudyResult(tables[MEASUREMENTS], manifest, tables.get(DIAGNOSTICS))
    return RESULTS[manifest["measurement"]](tables[MEASUREMENTS], manifest)


def _use_interval(manifest: dict[str, Any], interval: str) -> None:
    if manifest["measurement"] != "backflow":
        raise InputError(f"Only back-flow has a choice of interval, not {manifest['measurement']}.")
    manifest["analysis"] = checked_analysis(interval, manifest["analysis"]["margin"])
