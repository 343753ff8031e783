"""Find out what a training run remembers."""

import random
from importlib import import_module
from typing import Any

__version__ = "0.4.0"

# Exports load on first use, so that importing the package loads neither torch nor numba.
# A target is "module" or "module:name".
_EXPORTS = {
    "Learner": "learner.learner:Learner",
    "capture": "measure.tapes.block:capture",
    "Phase": "learner.phase:Phase",
    "backflow": "measure.backflow.run:backflow",
    "attribute": "measure.attribution.run:attribute",
    "memory_curve": "measure.curve.run:memory_curve",
    "tomography": "measure.tomography.run:tomography",
    "impact": "measure.impact.run:impact",
    "order_cost": "measure.order.run:order_cost",
    "spike": "measure.spike.run:spike",
    "compare": "measure.reading.comparison:compare",
    "switch": "measure.switch.run:switch",
    "probe_sensitivity": "measure.sensitivity.run:probe_sensitivity",
    "Monitor": "measure.monitor:Monitor",
    "histories": "histories",
    "load": "measure.reading.loading:load",
    "stream": "streams.analysis:stream",
    "sa": "sa",
    "audit_resume": "audit.auditing:audit_resume",
    "assert_resumes_exactly": "audit.auditing:assert_resumes_exactly",
    "watch": "watching.starting:watch",
    "Recorder": "records.recorder:Recorder",
    "diff": "records.comparing:diff",
    "save_state": "records.saving:save_state",
    "restore_state": "records.saving:restore_state",
    "InputError": "errors:InputError",
    "TrainmemWarning": "errors:TrainmemWarning",
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'trainmem' has no attribute {name!r}")
    module, _, attribute = _EXPORTS[name].partition(":")
    # Some libraries draw a random number when imported, which would shift the caller's stream.
    drawn = random.getstate()
    try:
        imported = import_module(f"trainmem.{module}")
    finally:
        random.setstate(drawn)
    return getattr(imported, attribute) if attribute else imported


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
