"""Two looks at optimizers and schedulers, which tell lost state from state that is never read."""

import warnings
from collections import defaultdict

from trainmem.audit.inside.actions.describe import optimizer_part
from trainmem.launch.events import Forecast, Settled
from trainmem.launch.process.identity import Process
from trainmem.observe.discovery.live import Live
from trainmem.privacy import error_text
from trainmem.state.checksums import checksum, checksums, combined
from trainmem.state.optimizers import OptimizerAdapter

_SETTLING = 3  # update records, so that optimizers that step in turn have all had theirs
_STEPS_AHEAD = 1000  # some hundredths of a second


class OptimizerWatch:
    def __init__(self, process: Process, live: Live, *, settling: bool = True) -> None:
        """`settling` is False if no optimizer differs, so that none has to be looked at."""
        self._updates = _SETTLING if settling else 0
        self._channel = process.channel
        self._optimizers = live.of_kind("optimizer")
        self._schedulers = live.of_kind("scheduler")

    def after_update(self, number: int) -> None:
        """What a step overwrites, such as a scratch buffer or a rate set by hand, is equal now."""
        if number > self._updates or not self._optimizers:
            return
        by_part = defaultdict(list)
        for path, optimizer in self._optimizers.items():
            values = OptimizerAdapter(optimizer, path, {}).read()
            keys = sorted(key for key in values if key.slot != "initial_lr")  # a scheduler's note
            for key, value in zip(keys, checksums([values[key] for key in keys]), strict=True):
                by_part[f"{path}:{optimizer_part(key)}"].append(value)
        self._channel.send(Settled({name: combined(parts) for name, parts in by_part.items()}))

    def run_ahead(self) -> None:
        """This moves the schedulers on, so it is one of the last things that the process does."""
        for path, scheduler in self._schedulers.items():
            position = repr(getattr(scheduler, "last_epoch", None))
            rates = []
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    for _ in range(_STEPS_AHEAD):
                        scheduler.step()
                        rates.append(
                            tuple(float(g["lr"]) for g in scheduler.optimizer.param_groups)
                        )
            except Exception as error:  # it has ended, or needs a metric
                self._channel.log(f"{path} ran {len(rates)} steps ahead: {error_text(error)}")
            if rates:
                self._channel.send(Forecast(path, position, checksum(rates), len(set(rates)) > 1))
