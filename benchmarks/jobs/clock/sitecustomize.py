"""Notes the clocks at a job's second update, where its start-up is over."""

import json
import os
import sys
import time
from pathlib import Path


def _hook_steps():
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = []

    def note(*_):
        steps.append(None)
        if len(steps) == 2:
            times = os.times()
            cpu = time.process_time() + times.children_user + times.children_system
            Path(os.environ["CLOCK_FILE"]).write_text(json.dumps([time.time(), cpu]))

    register_optimizer_step_post_hook(lambda *_: note() if len(steps) < 2 else None)


if "trainmem" not in sys.orig_argv:
    from trainmem.observe.patches import Patches

    Patches().after_import("torch", lambda _: _hook_steps())
