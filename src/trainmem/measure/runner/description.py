"""What the manifest says about a learner and its surroundings."""

import platform
from typing import Any

import numpy as np
import torch

from trainmem import __version__
from trainmem.learner.loop import LoopEngine
from trainmem.state.ranks import gathered
from trainmem.state.values import SCALARS, fingerprint, leaves, local

_USUAL_FIELDS = ("lr", "momentum", "betas", "weight_decay", "eps", "dampening", "nesterov", "alpha")


def model_fingerprint(loop: LoopEngine) -> str:
    """Equal for two builds that give the same trained state. Frozen weights are sampled."""
    shards = map(local, loop.learner.frozen.values())
    frozen = [shard.detach().reshape(-1)[:: 1 + shard.numel() // 4096] for shard in shards]
    trained = loop.base.only(("weights", "buffers", "optimizer", "average"))
    return joint_fingerprint([trained, frozen])


def joint_fingerprint(value: Any) -> str:
    """Of all ranks' values, if they measure together."""
    first, *others = gathered(fingerprint(value))
    return fingerprint([first, *others]) if others else first


def describe(loop: LoopEngine) -> dict[str, Any]:
    learner = loop.learner
    parameters = list(learner.model.parameters())
    described: dict[str, Any] = {
        "model": type(learner.model).__name__,
        "parameters": sum(p.numel() for p in parameters),
        "trainable": sum(p.numel() for p in parameters if p.requires_grad),
        "dtype": str(parameters[0].dtype),
        "optimizer": ", ".join(type(optimizer).__name__ for optimizer in learner.optimizers),
    }
    for field in _USUAL_FIELDS:
        values = loop.base.only(f"schedule.{field}").values()
        described[field] = ", ".join(dict.fromkeys(_text(value) for value in values))
    described.update(
        scheduler=", ".join(type(scheduler).__name__ for scheduler in learner.schedulers),
        scaler=learner.scaler is not None,
        average=learner.average is not None,
        extras=", ".join(learner.extras),
        clip=learner.clip,
        accumulate=learner.accumulate > 1 and learner.accumulate,
        autocast=learner.autocast and str(learner.autocast),
        step="replayed" if learner.capture else learner.step and "custom",
        outputs=loop.outputs,
    )
    return {name: value for name, value in described.items() if value}


def _text(value: Any) -> str:
    plain = [x if isinstance(x, SCALARS) else float(x) for x in leaves(value)]
    return "/".join(f"{x:.6g}" if isinstance(x, float) else str(x) for x in plain)


def versions() -> dict[str, str]:
    return {
        "trainmem": __version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
    }


def cpu_kind() -> str:
    """Kernels for another instruction set round otherwise."""
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
