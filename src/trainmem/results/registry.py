"""The class of result for each measurement."""

from trainmem.results.attribution import AttributionResult
from trainmem.results.backflow import BackflowResult
from trainmem.results.curve import CurveResult
from trainmem.results.impact import ImpactResult
from trainmem.results.order import OrderResult
from trainmem.results.result import Result
from trainmem.results.sensitivity import SensitivityResult
from trainmem.results.switch import SwitchResult
from trainmem.results.tomography import TomographyResult

_KINDS: list[type[Result]] = [
    BackflowResult,
    AttributionResult,
    CurveResult,
    TomographyResult,
    SwitchResult,
    ImpactResult,
    OrderResult,
    SensitivityResult,
]
RESULTS = {kind.measurement: kind for kind in _KINDS}
