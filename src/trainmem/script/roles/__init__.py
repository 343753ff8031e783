"""What each kind of run does. The watcher tells its role of every moment that matters."""

from trainmem.script.roles.base import Role
from trainmem.script.roles.resuming import Repair, Resume
from trainmem.script.roles.training import Interrupted, Reference, Repeat, UndoneSave

ROLES: dict[str, type[Role]] = {
    "reference": Reference,
    "repeat": Repeat,
    "interrupted": Interrupted,
    "undone save": UndoneSave,
    "resume": Resume,
    "repair": Repair,
}
