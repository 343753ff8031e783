"""Which save has a resume loaded, and which of its objects is which? This imports no torch."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from trainmem.state.carriers import TABLE, WIRING, Key
from trainmem.state.fingerprint import Fingerprint
from trainmem.watching.moments import Moment, Names, weights_checksum
from trainmem.watching.store import RankStore, SaveId, SaveNote


def loaded_save(
    store: RankStore, saves: Mapping[SaveId, SaveNote], now: Moment, files: Collection[str]
) -> SaveId | None:
    """By its content, and else by its files. No checkpoint is read."""
    newest_first = sorted(saves, reverse=True)
    weights = weights_checksum(now.entries)
    exact = [save for save in newest_first if saves[save].weights == weights]
    present = {entry.checksum for entry in now.entries.values()}

    def score(save: SaveId) -> tuple[int, bool]:
        """How many of its trained values the resume has, and whether the job trained on from it."""
        for source in (store, store.of_rank(0)):
            if moment := source.moment(save, "save"):
                after = source.moment(save, "update")
                trained = _trained_checksums(moment) | _trained_checksums(after or moment)
                return len(trained & present), after is not None
        return 0, False

    if len(exact) == 1 and score(exact[0])[0]:
        return exact[0]
    scores = {save: score(save) for save in exact or newest_first}
    if any(matches for matches, _ in scores.values()):
        return max(scores, key=scores.__getitem__)
    # An old save has no fingerprint any more, but still the checksum of its weights.
    pruned = [save for save in exact if not store.of_rank(0).moment(save, "save")]
    by_name = [save for save in newest_first if not set(saves[save].files).isdisjoint(files)]
    return next(iter(pruned or by_name), None)


def _trained_checksums(moment: Moment) -> set[str]:
    """A rate or a count may be that of any other run too, so only tensors' values tell."""
    return {
        entry.checksum
        for key, entry in moment.entries.items()
        if entry.moved and entry.role == "state" and entry.whole_number is None
        if TABLE[key.carrier].rests and not TABLE[key.carrier].is_input and key.carrier != "scaler"
        if not key.path.endswith(".step") and "param_groups" not in key.name
    }


def later_save(saves: Mapping[SaveId, SaveNote], loaded: SaveId) -> int | None:
    """The step of the newest finished save of the same training, if that is not the loaded one."""
    steps = [
        save.step
        for save, saved in sorted(saves.items())
        if save > loaded and save.step > loaded.step and saved.is_written
        if saved.training == saves[loaded].training
        if saved.is_whole or not saves[loaded].is_whole
    ]
    return steps[-1] if steps else None


def renamed(saved: Moment, now: Moment) -> Moment:
    """`saved`, with the keys that the resume has for the same values.

    A resume may go through other functions, or wrap its model otherwise.
    """
    owners = _counterparts(saved.names, now.names)
    groups: dict[tuple[str, str], list[Key]] = defaultdict(list)
    for key in saved.entries:
        groups[_group(key)].append(key)
    groups_now: dict[tuple[str, str], list[Key]] = defaultdict(list)
    for key in now.entries:
        groups_now[_group(key)].append(key)
    entries: Fingerprint = {}
    fresh = dict(saved.fresh)
    split = []
    for (carrier, owner), keys in groups.items():
        owner_now = owners.get(owner, owner)
        pairs = _paired(keys, groups_now[carrier, owner_now], saved.entries, now.entries)
        for key in keys:
            key_now = pairs.get(key, key._replace(owner=owner_now))
            entries[key_now] = saved.entries[key]._replace(key=key_now)
            if key.path in saved.fresh:
                fresh[key_now.path] = saved.fresh[key.path]
    for owner, path in _split_names(saved.names, now.names, owners):
        for key in groups.get(("variable", owner), ()):
            key_now = key._replace(owner=path)
            entries[key_now] = saved.entries[key]._replace(key=key_now)
            split.append(path)
    landmarks = {owners.get(owner, owner): value for owner, value in saved.landmarks.items()}
    writes = {owners.get(owner, owner): count for owner, count in saved.writes.items()}
    advances = {owners.get(owner, owner): count for owner, count in saved.advances.items()}
    return replace(
        saved,
        advances=advances,
        writes=writes,
        entries=entries,
        fresh=fresh,
        landmarks=landmarks,
        split=split,
    )


def _split_names(
    saved: Mapping[str, Names], now: Mapping[str, Names], owners: Mapping[str, str]
) -> list[tuple[str, str]]:
    """Each saved variable, with an attribute that led to it and now holds an object of its own."""
    taken = set(owners.values())
    return [
        (owner, label)
        for owner, names in saved.items()
        for label in names.labels
        if "." in label and label not in taken and label in now
        if names.kind == now[label].kind == "variable"
    ]


def _group(key: Key) -> tuple[str, str]:
    """An average that was not restored no longer looks like one, so variables go by name alone."""
    is_variable = not (key.name or key.slot) and key.carrier in ("average", "other")
    return ("variable" if is_variable else key.carrier), key.owner


def _counterparts(saved: Mapping[str, Names], now: Mapping[str, Names]) -> dict[str, str]:
    """The resume's path of each saved object. One that it lacks gets a path that none has."""
    pairs = {owner: owner for owner in saved if owner in now and _fit(saved[owner], now[owner])}
    free = {path: names for path, names in now.items() if path not in pairs}

    def shares_a_label(owner: str, path: str) -> bool:
        return not set(saved[owner].labels).isdisjoint(now[path].labels)

    def has_another_name(owner: str, path: str) -> bool:
        """A loop's variable may be left on another object, which then goes by that name."""
        return _fit(saved[owner], now[path]) and shares_a_label(owner, path)

    def has_another_wrapper(owner: str, path: str) -> bool:
        return saved[owner].kind == now[path].kind and shares_a_label(owner, path)

    def is_the_only_one(owner: str, path: str) -> bool:
        type_name = saved[owner].type_name
        if saved[owner].kind in ("variable", "generator") or now[path].type_name != type_name:
            return False
        unpaired = [names for other, names in saved.items() if other not in pairs]
        return [names.type_name for names in (*unpaired, *free.values())].count(type_name) == 2

    for fits in (has_another_name, has_another_wrapper, is_the_only_one):
        for owner in [owner for owner in saved if owner not in pairs]:
            if path := next((path for path in free if fits(owner, path)), None):
                pairs[owner] = path
                del free[path]
    return {owner: pairs.get(owner, f"{owner}'" if owner in now else owner) for owner in saved}


def _fit(saved: Names, now: Names) -> bool:
    """A variable may hold a value of another type."""
    return saved.kind == now.kind and (saved.kind == "variable" or saved.type_name == now.type_name)


def _paired(
    keys: list[Key], keys_now: list[Key], saved: Fingerprint, now: Fingerprint
) -> dict[Key, Key]:
    def inside(key: Key) -> str:
        return f"{key.name}.{key.slot}".strip(".")

    by_name = {inside(key): key for key in keys_now}
    pairs = {key: by_name.pop(inside(key)) for key in keys if inside(key) in by_name}
    left = [key for key in keys if key not in pairs]
    left_now = list(by_name.values())
    are_alike = [saved[key].checksum for key in left] == [now[key].checksum for key in left_now]
    # The same values under other names. But a tie between other weights is another tie.
    if are_alike and not (pairs and keys[0].carrier == WIRING and len(left) < len(pairs) // 2):
        pairs.update(zip(left, left_now, strict=True))
    return pairs
