"""Callbacks for the Hugging Face Trainer."""

from trainmem.errors import require

require("transformers", "huggingface")

from trainmem.integrations.huggingface import MeasureCallback, RecorderCallback  # noqa: E402

__all__ = ["MeasureCallback", "RecorderCallback"]
