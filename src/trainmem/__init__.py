"""Find out what a training run remembers."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Exports load on first use, so that importing the package loads neither torch nor numba.
# A target is "module" or "module:name".
_EXPORTS = {
    "Learner": "engines.learner:Learner",
    "Phase": "engines.phase:Phase",
    "backflow": "measure.backflow:backflow",
    "histories": "measure.histories",
    "load": "results.loading:load",
    "InputError": "errors:InputError",
    "TrainmemWarning": "errors:TrainmemWarning",
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'trainmem' has no attribute {name!r}")
    module, _, attribute = _EXPORTS[name].partition(":")
    found = import_module(f"trainmem.{module}")
    return getattr(found, attribute) if attribute else found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
