"""One fault is one cause, though several values differ by it."""

from dataclasses import dataclass, replace

from trainmem.audit.proving.search import Unit
from trainmem.launch.suspect import Suspect
from trainmem.report.text import first_few
from trainmem.state.carriers import WIRING


@dataclass(frozen=True)
class Fault:
    unit: Unit  # the suspects that repair it
    suspect: Suspect  # the one that stands for them
    carrier: str
    confirmed: bool
    followers: tuple[str, ...] = ()  # the paths of what differs only because of it


def merged(faults: list[Fault], suspects: list[Suspect], set_on_the_way: list[str]) -> list[Fault]:
    """`set_on_the_way` names variables that differ only until the resume has worked them out."""
    # State is loaded by position, so under another order it lands on other parameters. To put it
    # back is repair enough, but the order is the cause.
    reordered = next((suspect for suspect in suspects if suspect.link == "order"), None)
    misplaced = [fault for fault in faults if fault.carrier == "optimizer"]
    leaders: list[Fault] = []
    if reordered and misplaced:
        leaders.append(Fault((), reordered, WIRING, all(fault.confirmed for fault in misplaced)))
    # Of those that belong together, the one that comes first here stands for the rest.
    for fault in sorted(faults, key=lambda fault: fault.suspect.name in set_on_the_way):
        for at, leader in enumerate(leaders):
            if _follows_from(fault.suspect, leader.suspect, set_on_the_way):
                leaders[at] = _with_follower(leader, fault)
                break
        else:
            leaders.append(fault)
    return list(map(_with_followers_named, leaders))


def _follows_from(suspect: Suspect, leader: Suspect, set_on_the_way: list[str]) -> bool:
    if leader.link == "order":
        return suspect.link == "order" or suspect.carrier == "optimizer"
    if leader.lost and leader.lost.cause == "the average":
        return suspect.lost is not None and suspect.lost.cause == "the average"
    return suspect.name in set_on_the_way and suspect.parent == leader.parent


def _with_follower(leader: Fault, follower: Fault) -> Fault:
    followers = (*leader.followers, follower.suspect.path)
    return replace(leader, unit=leader.unit + follower.unit, followers=followers)


def _with_followers_named(fault: Fault) -> Fault:
    if not fault.followers:
        return fault
    what = f"{fault.suspect.what}, and so {first_few(fault.followers, 3)}"
    return replace(fault, suspect=replace(fault.suspect, what=what))
