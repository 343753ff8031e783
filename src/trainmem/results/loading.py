"""Reading a run folder back into the result that wrote it."""

from pathlib import Path

from trainmem.errors import InputError
from trainmem.results.backflow import BackflowResult
from trainmem.results.folder import MEASUREMENTS, read_data
from trainmem.results.result import Report, Result

_KINDS: list[type[Result]] = [BackflowResult]
RESULTS = {kind.measurement: kind for kind in _KINDS}


def load(path: str | Path) -> Report:
    """Read a folder that `save`, `out=`, `trainmem run` or `trainmem demo` wrote."""
    manifest, tables = read_data(Path(path))
    if manifest["measurement"] not in RESULTS:
        raise InputError(
            f"{path} holds a {manifest['measurement']!r} run; upgrade trainmem to read it."
        )
    return RESULTS[manifest["measurement"]](tables[MEASUREMENTS], manifest)
