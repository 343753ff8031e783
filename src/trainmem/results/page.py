"""A released import path. The code is in `trainmem.report.page`."""

from trainmem.report.page import Finding, Page, Section

__all__ = ["Finding", "Page", "Section"]
