"""Callbacks for the Hugging Face Trainer."""

from trainmem.errors import require

require("transformers", "huggingface")

from trainmem.measure.huggingface import MeasureCallback  # noqa: E402
from trainmem.records.huggingface import RecorderCallback  # noqa: E402

__all__ = ["MeasureCallback", "RecorderCallback"]
