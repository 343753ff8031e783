"""Callbacks for Lightning."""

from trainmem.errors import require

require("lightning", "lightning")

from trainmem.measure.lightning import MeasureCallback  # noqa: E402
from trainmem.records.lightning import RecorderCallback  # noqa: E402

__all__ = ["MeasureCallback", "RecorderCallback"]
