"""Callbacks for Lightning."""

from trainmem.errors import require

require("lightning", "lightning")

from trainmem.integrations.lightning import MeasureCallback, RecorderCallback  # noqa: E402

__all__ = ["MeasureCallback", "RecorderCallback"]
