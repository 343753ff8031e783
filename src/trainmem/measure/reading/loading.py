"""Reading a run folder back into the result that wrote it."""

from pathlib import Path
from typing import Any

from trainmem.errors import InputError
from trainmem.measure.lasting.result import LastingResult
from trainmem.measure.order.span_result import SpanResult
from trainmem.measure.reading.registry import RESULTS
from trainmem.measure.reading.study import StudyResult
from trainmem.measure.results.folder import DIAGNOSTICS, MEASUREMENTS, read_data
from trainmem.measure.results.report import Report, Unmeasured
from trainmem.measure.results.result import checked_analysis
from trainmem.measure.spike.result import SpikeResult


def load(path: str | Path, *, interval: str | None = None) -> Report:
    """Read a result back from its run folder.

    Args:
        path: A folder that `save`, `out=`, `trainmem run` or `trainmem demo` wrote.
        interval: For back-flow, another kind of interval than the one that was saved.

    Returns:
        The result, as the measurement or study returned it.

    Example:
        >>> import tempfile
        >>> import torch
        >>> import trainmem as tm
        >>> model = torch.nn.Linear(2, 2)
        >>> learner = tm.Learner(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
        >>> data = torch.utils.data.TensorDataset(torch.randn(40, 2), torch.arange(40) % 2)
        >>> histories, probe = tm.histories.rows(data, batch_size=4), [torch.randn(8, 2)]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result = tm.backflow(learner, histories, probe, repeats=2, out=folder)
        ...     tm.load(folder).summary.equals(result.summary)
        True
    """
    manifest, tables = read_data(Path(path))
    if "capture" in manifest and tables[MEASUREMENTS].empty:
        return Unmeasured(tables[MEASUREMENTS], manifest)
    if manifest["measurement"] == SpikeResult.measurement:
        return SpikeResult(tables[MEASUREMENTS], manifest)
    if "stream" in manifest:
        return SpanResult(tables[MEASUREMENTS], manifest)
    if "pairs" in manifest:
        return LastingResult(tables[MEASUREMENTS], manifest)
    study = manifest["measurement"] == "study"
    for part in [cell["manifest"] for cell in manifest["cells"]] if study else [manifest]:
        if part["measurement"] not in RESULTS:
            raise InputError(
                f"{path} holds a {part['measurement']!r} run; upgrade trainmem to read it."
            )
        if interval:
            _use_interval(part, interval)
    if study:
        manifest["settings"]["interval"] = interval or manifest["settings"]["interval"]
        return StudyResult(tables[MEASUREMENTS], manifest, tables.get(DIAGNOSTICS))
    return RESULTS[manifest["measurement"]](tables[MEASUREMENTS], manifest)


def _use_interval(manifest: dict[str, Any], interval: str) -> None:
    if manifest["measurement"] != "backflow":
        raise InputError(f"Only back-flow has a choice of interval, not {manifest['measurement']}.")
    if "level" in manifest["analysis"] and interval != "t":
        raise InputError("Only t intervals allow for repeats that stopped once they had an answer.")
    manifest["analysis"] |= checked_analysis(interval, manifest["analysis"]["margin"])
