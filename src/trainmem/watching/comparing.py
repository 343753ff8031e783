"""Compare a resume's fingerprint with that of the save that it loaded. This imports no torch."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from trainmem.state.carriers import WIRING
from trainmem.state.divergence import carrier_of
from trainmem.watching.store import Part, Saved, SaveId, Store, Verdict, View

_SEARCHED = 50  # of the newest saves, for one that fits only in part
_TELLING = ("weights", "optimizer", "buffers", "average")
_OF_A_RANK = ("rng", "data", "buffers", "gradients", "other")
_AHEAD = 2  # batches that a loop may have drawn before its first pass
_SAME_LOSS = 2e-3  # relative; another kernel in bf16 moves a mean loss less, another batch more
_KILLED = "since the job ended before it trained on from that save"


@dataclass
class Resume:
    """What this process saw up to its first step."""

    view: View  # at the first training pass
    weights: str  # one checksum of them all
    ranks: int
    samples: dict[str, str]  # as a row of the record has them, at that pass
    row: dict[str, Any]  # of the first update
    files: list[str] = field(default_factory=list)  # that it loaded
    assigned: list[str] = field(default_factory=list)  # checksums of the states given to generators
    has_reseeded: bool = False  # after the load


def judge(store: Store, resume: Resume) -> Verdict:
    moments = (part for part in resume.view.parts if part.carrier == "optimizer")
    verdict = Verdict(resume.ranks, has_moments=any(len(part.sums) > 1 for part in moments))
    first = store.of_rank(0)
    saves = {**first.saves(), **store.saves()}
    saves = {key: saves[key] for key in sorted(saves)}
    if (save := _loaded(store, saves, resume)) is None:
        return verdict
    verdict.save = save
    newer = [
        key.step
        for key, each in saves.items()
        if key > save and key.step > save.step and each.is_written
        if each.is_whole or not saves[save].is_whole
    ]
    verdict.later = newer[-1] if newer else None
    if saves[save].ranks != resume.ranks:
        _Comparison(first, save, resume, verdict).of_another_layout(saves[save].ranks)
    elif store.view(save, "save"):
        _Comparison(store, save, resume, verdict).of_this_rank()
    else:
        _Comparison(first, save, resume, verdict).of_a_silent_rank(store)
    verdict.lost = list(dict.fromkeys(verdict.lost))
    return verdict


def _loaded(store: Store, saves: dict[SaveId, Saved], resume: Resume) -> SaveId | None:
    """By its content, and else by its files."""
    newest_first = list(reversed(saves))
    exact = [key for key in newest_first if saves[key].weights == resume.weights]
    now = {value for part in resume.view.parts for value in part.sums.values()}

    def score(key: SaveId) -> tuple[int, bool]:
        source = store if store.view(key, "save") else store.of_rank(0)
        view = source.view(key, "save")
        parts = [part for part in view.parts if part.carrier in _TELLING] if view else []
        moved = (part.sums[name] for part in parts for name in part.sums.keys() - set(part.still))
        return sum(value in now for value in moved), source.view(key, "pass") is not None

    scores = {key: score(key) for key in exact or newest_first[:_SEARCHED]}
    if any(matches for matches, _ in scores.values()):
        return max(scores, key=scores.__getitem__)
    return next((key for key in newest_first if set(saves[key].files) & set(resume.files)), None)


class _Comparison:
    def __init__(self, store: Store, save: SaveId, resume: Resume, verdict: Verdict) -> None:
        self._store = store
        self._save = save
        self._resume = resume
        self._verdict = verdict
        self._at_pass = store.view(save, "pass")
        self._saved = self._at_pass or store.view(save, "save") or View([], [], [])

    def _pairs(self, role: str) -> Iterator[tuple[Part, Part | None]]:
        for saved in (part for part in self._saved.parts if part.role == role):
            yield saved, _counterpart(saved, self._saved, self._resume.view)

    def of_this_rank(self) -> None:
        self._state(())
        batches = (self._saved.batch, self._resume.view.batch)
        same_batch = batches[0] == batches[1] if self._at_pass and all(batches) else None
        has_lost_rng = self._generators(same_batch)
        self._data(same_batch, has_lost_rng)
        self._plain_values()

    def of_another_layout(self, ranks: int) -> None:
        sharded = {*self._saved.sharded, *self._resume.view.sharded}
        self._state({*_OF_A_RANK, *sharded})
        had = [s for s, _ in self._pairs("state") if s.carrier == "optimizer" and len(s.sums) > 1]
        if had and not self._verdict.has_moments:
            self._verdict.lost.append(("optimizer", had[0].path))
        what = (
            "the shards, the generators and the data" if sharded else "the generators and the data"
        )
        self._verdict.open.append(f"{what}, since the number of ranks was {ranks}")

    def of_a_silent_rank(self, own: Store) -> None:
        """It took no part in the save, so it has only its rows, and what it shares with rank 0."""
        self._state({*_OF_A_RANK, *self._saved.sharded})
        start, step, passes = self._save
        row, following = own.row(start, step), own.row(start, step + 1)
        if row is None or passes:
            self._verdict.open.append(
                "what a rank has of its own, since it took no part in the save"
            )
            return
        for name, value in self._resume.samples.items():
            carrier = carrier_of(name)
            is_own = carrier == "buffers" or carrier in self._saved.sharded
            if is_own and row["state"].get(name, value) != value:
                self._verdict.lost.append((carrier, name.partition(":")[2].removesuffix(".sample")))
        self._generators_by_rows(row, following)
        losses = (following["loss"] if following else None, self._resume.row["loss"])
        if losses[0] is None or losses[1] is None:
            self._verdict.open.append(f"the data of a rank that saved nothing, {_KILLED}")
        elif not (self._verdict.lost or math.isclose(losses[0], losses[1], rel_tol=_SAME_LOSS)):
            self._verdict.lost.append(("data", "the first batch"))

    def _generators_by_rows(self, row: dict[str, Any], following: dict[str, Any] | None) -> None:
        for saved in (saved for saved, _ in self._pairs("generator") if saved.has_moved):
            name = f"rng:{saved.path}"
            if following:
                fits = following["state"].get(name) == self._resume.row["state"].get(name)
            else:
                fits = row["state"].get(name) in self._resume.assigned or self._resume.has_reseeded
            if not fits:
                self._verdict.lost.append(("rng", saved.path))

    def _state(self, left_out: Collection[str]) -> None:
        for saved, now in self._pairs("state"):
            if saved.carrier in left_out:
                continue
            if not self._at_pass:
                saved, now = (
                    _settled(saved, saved.unsettled),
                    now and _settled(now, saved.unsettled),
                )
            if now is None and saved.carrier not in ("optimizer", "gradients"):
                if saved.has_moved and saved.carrier != WIRING:
                    self._verdict.open.append(f"{saved.path}, which the resume does not have")
            elif names := _differing(saved, now):
                self._note_difference(saved, names)

    def _note_difference(self, saved: Part, names: list[str]) -> None:
        if saved.carrier == "average" and not saved.has_moved:
            # It may be a reference model that the loss reads, or a copy that nothing reads.
            self._verdict.open.append(
                f"the effect of {saved.path}, a fixed copy of the weights that now has other values"
            )
        else:
            path = f"{saved.path}.{names[0]}".rstrip(".") if len(names) == 1 else saved.path
            self._verdict.lost.append((saved.carrier, path))

    def _plain_values(self) -> None:
        """Local variables that are constant or not yet bound differ in every resume."""
        moved, settings = [], []
        for saved, now in self._pairs("plain"):
            if now and now.sums == saved.sums:
                continue
            if saved.has_moved:
                if now or _is_attribute(saved):
                    moved.append(saved.path)
            elif now and saved.carrier == "schedule":
                self._verdict.lost.append(("schedule", saved.path))
            elif now and saved.type_name in ("int", "float") and _is_attribute(saved):
                settings.append(saved.path)
        self._verdict.apart += moved + settings

    def _generators(self, same_batch: bool | None) -> bool:
        """Returns whether one is lost."""
        resume, before = self._resume, len(self._verdict.lost)
        at_save = self._store.view(self._save, "save") or self._saved
        given = {p.path for p in at_save.parts if p.sums.get("") in resume.assigned}
        for saved, now in self._pairs("generator"):
            if now is None or not saved.has_moved or now.sums == saved.sums:
                continue
            # One that was restored differs by now only because other batches were drawn.
            if saved.path in given and not same_batch:
                continue
            is_global = saved.type_name == saved.path
            is_certain = now.sums[""] == saved.fresh or (is_global and not resume.has_reseeded)
            if self._at_pass or is_certain:
                self._verdict.lost.append(("rng", saved.path))
            else:
                self._verdict.open.append(f"{saved.path}, {_KILLED}")
        return len(self._verdict.lost) > before

    def _data(self, same_batch: bool | None, has_lost_rng: bool) -> None:
        verdict = self._verdict
        pairs = [(s, now) for s, now in self._pairs("position") if now and s.has_moved]
        moved = [(saved, now) for saved, now in pairs if saved.sums != now.sums]
        restarted = self._loader_restarted()
        if same_batch:
            verdict.apart += [saved.path for saved, _ in moved]
        elif same_batch is False and (moved or restarted or not has_lost_rng):
            paths = [saved.path for saved, _ in moved[:3]] or [
                _LOADER if restarted else "the first batch"
            ]
            verdict.lost += [("data", path) for path in paths]
        elif same_batch is None:
            for saved, now in moved:
                self._position(saved, now)
            if restarted:
                verdict.lost.append(("data", _LOADER))
            elif restarted is None:
                verdict.open.append(f"{_LOADER}, {_KILLED}")

    def _position(self, saved: Part, now: Part) -> None:
        """The resume has drawn a batch since, so a restored counter is a little further on."""
        if saved.count is not None and now.count is not None and now.count > saved.count:
            return
        # Back at the start, which the end of an epoch explains too.
        if now.sums[""] == saved.fresh and saved.count != 0:
            self._verdict.lost.append(("data", saved.path))
        else:
            self._verdict.open.append(f"{saved.path}, {_KILLED}")

    def _loader_restarted(self) -> bool | None:
        """None if that cannot be told."""
        if not self._saved.loaders:
            return False
        saved = self._saved.loaders[0]
        for now in self._resume.view.loaders:
            if (
                saved.left is not None
                and now.left is not None
                and 0 <= saved.left - now.left <= _AHEAD
            ):
                return False
            if 0 <= now.yielded - saved.yielded <= _AHEAD and saved.yielded > _AHEAD:
                return False
            if now.restarts and now.yielded <= _AHEAD:
                return True
        return False if saved.left is not None and saved.left <= _AHEAD else None


_LOADER = "the DataLoader's place in its epoch"


def _counterpart(saved: Part, among: View, now: View) -> Part | None:
    if same := now.by_place.get((saved.carrier, saved.path)):
        return same

    def alike(view: View) -> list[Part]:
        return [p for p in view.parts if p.carrier == saved.carrier or saved.carrier == "average"]

    # A resume has not yet seen its averages move, so it takes them for plain values.
    fitting = [p for p in alike(now) if p.carrier in (saved.carrier, "other")]
    by_name = [part for part in fitting if part.path == saved.path]
    if by_name := by_name or [part for part in fitting if set(part.labels) & set(saved.labels)]:
        return by_name[0]
    # A resume may go through other functions. Then the only one of a type is the same thing.
    ours, theirs = (
        [p for p in alike(view) if p.type_name == saved.type_name] for view in (among, now)
    )
    is_object = saved.role == "state" and "" not in saved.sums
    return theirs[0] if is_object and len(ours) == len(theirs) == 1 else None


def _is_attribute(part: Part) -> bool:
    owner, _, name = part.path.rpartition(".")
    return bool(owner) and name.isidentifier()


def _settled(part: Part, unsettled: list[str]) -> Part:
    left_out = set(unsettled)
    return replace(part, sums={name: v for name, v in part.sums.items() if name not in left_out})


def _differing(saved: Part, now: Part | None) -> list[str]:
    sums = now.sums if now else {}
    if sums.keys().isdisjoint(saved.sums) and list(sums.values()) == list(saved.sums.values()):
        return []  # the same values under other names
    # A load may add a field to a parameter group, or a scheduler may set one only later.
    may_lack = saved.carrier == "schedule"
    changed = [
        name
        for name, value in saved.sums.items()
        if sums.get(name, value if may_lack else None) != value
    ]
    # Ties and shared tensors have a name only where they exist.
    new = [name for name in sums if name not in saved.sums] if saved.carrier == WIRING else []
    return changed + new
