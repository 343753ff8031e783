"""Audit each framework's usual checkpoint with --resize and with --crash: the table in the docs.

python benchmarks/preemption.py [FRAMEWORK ...]. DeepSpeed needs TRAINMEM_PYTHON_DEEPSPEED.
"""

import os
import sys
from pathlib import Path

import trainmem as tm

SCRIPT = Path(__file__).parents[1] / "tests" / "audit" / "scripts" / "usual_saves.py"
FRAMEWORKS = ("trainer", "accelerate", "lightning", "deepspeed", "dcp", "save_state")
# The default store would listen on every interface.
LOCAL = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]


def command(framework: str, ranks: int) -> list[str]:
    python = os.environ["TRAINMEM_PYTHON_DEEPSPEED"] if framework == "deepspeed" else sys.executable
    launcher = ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", python, "-m", "torch.distributed.run"]
    script = [str(SCRIPT), "--out", "{dir}", "--fault", framework]
    return [*launcher, f"--nproc-per-node={ranks}", *LOCAL, *script]


for framework in sys.argv[1:] or FRAMEWORKS:
    for test, ranks in (("resize", 1), ("crash", 2)):
        print(f"\n== {framework}, --{test}, from 2 ranks to {ranks}", flush=True)
        resume = [*command(framework, ranks), "--resume"]
        try:
            print(tm.audit_resume(command(framework, 2), resume, **{test: True}), flush=True)
        except tm.InputError as error:
            print(error, flush=True)
