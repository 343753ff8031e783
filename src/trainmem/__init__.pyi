# Written by `python tests/test_interface.py`, for editors.
# isort: skip_file

from .errors import InputError as InputError
from .learner.learner import Learner as Learner
from .measure.monitor import Monitor as Monitor
from .learner.phase import Phase as Phase
from .records.recorder import Recorder as Recorder
from .errors import TrainmemWarning as TrainmemWarning
from .audit.auditing import assert_resumes_exactly as assert_resumes_exactly
from .measure.attribution import attribute as attribute
from .audit.auditing import audit_resume as audit_resume
from .measure.backflow import backflow as backflow
from .tapes.block import capture as capture
from .results.comparison import compare as compare
from .records.comparing import diff as diff
from . import histories as histories
from .measure.impact import impact as impact
from .results.loading import load as load
from .measure.curve import memory_curve as memory_curve
from .measure.order import order_cost as order_cost
from .measure.sensitivity import probe_sensitivity as probe_sensitivity
from .records.saving import restore_state as restore_state
from . import sa as sa
from .records.saving import save_state as save_state
from .measure.spikes.spike import spike as spike
from .streams.analysis import stream as stream
from .measure.switch import switch as switch
from .measure.tomography import tomography as tomography
from .watching.starting import watch as watch

__version__: str
