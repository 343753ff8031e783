"""What watching may cost a job, and what it leaves out for that. This imports no torch."""

import time
from dataclasses import dataclass

# Shares of the job's time. With the hooks and the fingerprints they come to about 1%.
_SAMPLING_SHARE = 0.002  # once for the checksums, and once for the gradients
_SEARCHING_SHARE = 0.002
_WHOLE_SHARE = 0.02  # beyond this, a save gets one fingerprint and not two
_FREE_SECONDS = 5  # so that a short trial run is checked in full
FIRST_UPDATES = 64  # of each start, which are all sampled
_LONGEST_STRIDE = 1024


@dataclass
class WatchCost:
    """Of watching one rank, from its first update on."""

    seconds: float = 0.0
    job_seconds: float = 0.0
    updates: int = 0
    sampled_updates: int = 0
    saves: int = 0
    unfollowed_saves: int = 0  # whose next update has no fingerprint
    searched_saves: int = 0  # at the others, state was looked for only where it had been before

    def __add__(self, other: "WatchCost") -> "WatchCost":
        return WatchCost(**{name: value + vars(other)[name] for name, value in vars(self).items()})


class _Stride:
    """At which updates some work is done, so that it keeps to its share."""

    def __init__(self) -> None:
        self._stride = 1  # a power of two, so that two lives of a job choose the same updates
        self._seconds = 0.0
        self._times = 0

    def is_due(self, step: int) -> bool:
        return not step % self._stride

    def note(self, seconds: float, seconds_an_update: float) -> None:
        self._seconds += seconds
        self._times += 1
        self._stride = 1
        while self._stride < _LONGEST_STRIDE:
            if self._seconds / self._times <= _SAMPLING_SHARE * seconds_an_update * self._stride:
                break
            self._stride *= 2


class Budget:
    def __init__(self) -> None:
        self.cost = WatchCost()
        self._began = time.perf_counter()
        self._sampling = _Stride()
        self._reading_gradients = _Stride()
        self._searching_seconds = 0.0
        self._last_search_seconds = 0.0

    def begin(self) -> None:
        self._began = time.perf_counter()

    @property
    def job_seconds(self) -> float:
        return time.perf_counter() - self._began

    def samples(self, step: int) -> bool:
        return self._sampling.is_due(step)

    def sampled(self, seconds: float) -> None:
        self.cost.sampled_updates += 1
        self._sampling.note(seconds, self._seconds_an_update)

    def reads_gradients(self, step: int) -> bool:
        return self._reading_gradients.is_due(step)

    def has_read_gradients(self, seconds: float) -> None:
        self._reading_gradients.note(seconds, self._seconds_an_update)

    @property
    def _seconds_an_update(self) -> float:
        return self.job_seconds / max(1, self.cost.updates)

    def affords_a_second_fingerprint(self, seconds_so_far: float) -> bool:
        return seconds_so_far <= _FREE_SECONDS + _WHOLE_SHARE * self.job_seconds

    @property
    def affords_a_search(self) -> bool:
        allowed = _SEARCHING_SHARE * self.job_seconds
        return self._searching_seconds + self._last_search_seconds <= allowed

    def searched(self, seconds: float, *, is_start_up: bool) -> None:
        self._searching_seconds += 0 if is_start_up else seconds
        self._last_search_seconds = seconds
