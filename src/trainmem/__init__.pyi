# Written by `python tests/test_interface.py`, for editors.
# isort: skip_file

from .errors import InputError as InputError
from .learner.learner import Learner as Learner
from .measure.monitor import Monitor as Monitor
from .learner.phase import Phase as Phase
from .records.recorder import Recorder as Recorder
from .errors import TrainmemWarning as TrainmemWarning
from .audit.auditing import assert_resumes_exactly as assert_resumes_exactly
from .measure.attribution.run import attribute as attribute
from .audit.auditing import audit_resume as audit_resume
from .measure.backflow.run import backflow as backflow
from .measure.tapes.block import capture as capture
from .measure.reading.comparison import compare as compare
from .records.comparing import diff as diff
from . import histories as histories
from .measure.impact.run import impact as impact
from .measure.reading.loading import load as load
from .measure.curve.run import memory_curve as memory_curve
from .measure.order.run import order_cost as order_cost
from .measure.sensitivity.run import probe_sensitivity as probe_sensitivity
from .records.saving import restore_state as restore_state
from . import sa as sa
from .records.saving import save_state as save_state
from .measure.spike.run import spike as spike
from .streams.analysis import stream as stream
from .measure.switch.run import switch as switch
from .measure.tomography.run import tomography as tomography
from .watching.starting import watch as watch

__version__: str
