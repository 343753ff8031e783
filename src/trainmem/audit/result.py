"""The audit's result: its data, as text, as JSON and as a page."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from trainmem.audit.outcome import AuditData, AuditEvidence, Culprit
from trainmem.audit.wording import findings as wording
from trainmem.audit.wording import sections
from trainmem.report.base import BaseResult
from trainmem.report.page import Finding, Page, Section


@dataclass(frozen=True, repr=False)
class AuditResult(AuditData, BaseResult):
    """What `audit_resume` returns. Each key of `trainmem audit --json` is an attribute."""

    def to_dict(self) -> dict[str, Any]:
        nothing = 0.0 if self.verdict == "exact" else None
        damage = dict.fromkeys(("weights", "predictions", "in_updates"), nothing)
        if self.damage:
            damage = {name: getattr(self.damage, name) for name in damage} | asdict(self.damage)
        figures = asdict(self)
        del figures["evidence"]
        return {
            "format": 1,
            **figures,
            "restored": self.restored,
            "reason": self.reason,
            "culprits": [_fields(culprit) for culprit in self.culprits],
            "without_effect": [_fields(culprit) for culprit in self.without_effect],
            "damage": damage,
            "passed": self.passed,
            "keep": self.keep,
        }

    def with_evidence(self, evidence: Iterable[AuditEvidence]) -> "AuditResult":
        return replace(self, evidence=[*self.evidence, *evidence])

    def with_note(self, note: str) -> "AuditResult":
        return replace(self, notes=[*self.notes, note])

    def page(self) -> Page:
        return replace(super().page(), passed=self.passed)

    def sections(self) -> list[Section]:
        return sections.sections(self)

    def _title(self) -> str:
        return "Audit of a resume"

    def _findings_and_cautions(self) -> tuple[list[Finding], list[str]]:
        return wording.findings(self), wording.cautions(self)

    def _footer(self) -> str:
        return f"\nThe audit ran your commands {self.runs} times, with wandb turned off."

    def _page_settings(self) -> dict[str, Any]:
        chosen = {name: value for name, value in self.settings.items() if value is not None}
        return chosen | {"runs": self.runs, "wandb": "turned off in every run"}


def _fields(culprit: Culprit) -> dict[str, Any]:
    return {name: value for name, value in asdict(culprit).items() if name != "excerpts"}
