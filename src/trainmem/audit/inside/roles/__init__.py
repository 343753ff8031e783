"""What each kind of run does. The watcher tells its role of every moment that matters."""

from typing import Any

from trainmem.audit.inside.roles.base import Role
from trainmem.audit.inside.roles.crashing import Copier, Restart
from trainmem.audit.inside.roles.resizing import Resized, ResizedReference
from trainmem.audit.inside.roles.resuming import ChoosingResume, PlainResume, Repair
from trainmem.audit.inside.roles.training import Interrupted, Reference, Repeat, UndoneSave
from trainmem.launch import plans
from trainmem.launch.process.identity import Process
from trainmem.observe.tracking.lines import Tracer

_ROLES: dict[type, Any] = {
    plans.ReferencePlan: Reference,
    plans.RepeatPlan: Repeat,
    plans.InterruptedPlan: Interrupted,
    plans.UndoneSavePlan: UndoneSave,
    plans.ResumePlan: PlainResume,
    plans.ChoicePlan: ChoosingResume,
    plans.RepairPlan: Repair,
    plans.CopyingPlan: Copier,
    plans.RestartPlan: Restart,
}
_RESIZING: dict[type, Any] = {
    plans.ReferencePlan: ResizedReference,
    plans.ResumePlan: Resized,
    plans.RepairPlan: Resized,
}


def role_for(process: Process, tracer: Tracer) -> Role:
    plan = process.launch.plan
    roles = _ROLES | _RESIZING if process.launch.options.resize else _ROLES
    return roles[type(plan)](process, tracer, plan)
