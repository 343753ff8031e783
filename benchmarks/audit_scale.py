"""The scratch and the CPU time of a whole audit, over one checkpoint and one plain run.

python benchmarks/audit_scale.py [MILLIONS:RANKS ...]

The script trains ten square layers with AdamW for 12 updates, has rounding noise, saves after
update 2, and does not load its optimizer. CPU time is that of the whole machine, so keep it idle.
"""

import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil


def train(rank, ranks, width, folder, resume):
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(10)))
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = f"file://{folder}/store-{os.getppid()}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    if resume:
        model.load_state_dict(torch.load(Path(folder, "last.pt"))[0])
    for update in range(3 if resume else 1, 13):
        x = torch.randn(2, width, generator=torch.Generator().manual_seed(2 * update + rank))
        y = model(x)
        y = y * (1 + 2e-7 * torch.tensor(list(os.urandom(y.numel()))).view_as(y) / 255)
        (y - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if update == 2 and rank == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], Path(folder, "last.pt"))


def cpu_seconds():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def bytes_in(folder):
    sizes = {}  # by inode, since hard links take no room
    for root, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                status = os.lstat(Path(root, name))
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def measure(millions, ranks):
    import trainmem as tm

    os.environ["OMP_NUM_THREADS"] = "1"
    words = [sys.executable, __file__, "--train", str(ranks), str(int((millions * 1e5) ** 0.5))]
    with tempfile.TemporaryDirectory() as folder:
        began = cpu_seconds()
        subprocess.run([*words, folder], check=True)
        plain, checkpoint = cpu_seconds() - began, bytes_in(folder)
    sizes, done = [], threading.Event()
    with tempfile.TemporaryDirectory() as folder:

        def watch():
            while not done.wait(0.2):
                sizes.append(bytes_in(folder))

        threading.Thread(target=watch, daemon=True).start()
        began = cpu_seconds()
        result = tm.audit_resume([*words, "{dir}"], [*words, "{dir}", "resume"], scratch=folder)
        audit = cpu_seconds() - began
        done.set()
    assert [(c.carrier, c.confirmed) for c in result.culprits] == [("optimizer", True)], result
    print(
        f"{millions}M on {ranks} rank(s): scratch {max(sizes) / checkpoint:.1f} checkpoints, "
        f"CPU {audit / plain:.1f} plain runs of {plain:.0f} s, {result.runs} runs, "
        f"{result.compared} updates replayed",
        flush=True,
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        job = (int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], "resume" in sys.argv)
        if job[0] == 1:
            train(0, *job)
        else:
            from torch.multiprocessing import start_processes

            start_processes(train, job, job[0], start_method="fork")
    else:
        for case in sys.argv[1:] or ["10:1", "100:1", "10:2", "100:2"]:
            measure(*map(int, case.split(":")))
