"""The class of result for each measurement."""

from trainmem.measure.attribution.result import AttributionResult
from trainmem.measure.backflow.result import BackflowResult
from trainmem.measure.curve.by_part_result import CurveByPartResult
from trainmem.measure.curve.result import CurveResult
from trainmem.measure.impact.result import ImpactResult
from trainmem.measure.order.result import OrderResult
from trainmem.measure.results.result import Result
from trainmem.measure.sensitivity.result import SensitivityResult
from trainmem.measure.switch.result import SwitchResult
from trainmem.measure.tomography.result import TomographyResult

_KINDS: list[type[Result]] = [
    BackflowResult,
    AttributionResult,
    CurveResult,
    CurveByPartResult,
    TomographyResult,
    SwitchResult,
    ImpactResult,
    OrderResult,
    SensitivityResult,
]
RESULTS = {kind.measurement: kind for kind in _KINDS}
