"""Starts watched scripts by forking a process that has torch loaded, which saves seconds a run.

`serve` reads one request a line, and answers with the child's pid and then its exit status.
"""

import json
import os
import select
import subprocess
import sys


class Server:
    def __init__(self, *modules):
        self.process = subprocess.Popen(
            [sys.executable, __file__, *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def spawn(self, words, environment, cwd, output):
        assert words[0] == sys.executable
        request = json.dumps([words[1:], environment, str(cwd), str(output)])
        self.process.stdin.write(request.encode() + b"\n")
        return Child(self.process.stdout)

    def close(self):
        self.process.communicate()


class Child:
    def __init__(self, answers):
        self.answers, self.status = answers, None
        self.pid = int(answers.readline())

    def poll(self):
        return self.wait() if select.select([self.answers], [], [], 0)[0] else self.status

    def wait(self):
        if self.status is None:
            self.status = int(self.answers.readline())
        return self.status


def serve():
    import gc
    import importlib

    for name in ("torch._dynamo", "trainmem.audit.inside.hooks", *sys.argv[1:]):
        importlib.import_module(name)
    # torch 2.9 makes a folder on import, which every child would try to delete at its exit.
    if folder := getattr(sys.modules.get("torch.distributed.nn.jit.instantiator"), "_TEMP_DIR", 0):
        folder.cleanup()
    gc.freeze()
    for line in sys.stdin:
        if not (pid := os.fork()):
            return become(*json.loads(line))
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)


def become(arguments, environment, cwd, output):
    import atexit
    import runpy
    import traceback

    import numpy
    import torch

    from trainmem.launch.process.attach import attach

    os.setsid()
    os.chdir(cwd)
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.seed()  # as in a new process
    numpy.random.seed()
    sys.argv, sys.path[0] = arguments, os.path.dirname(arguments[0])  # noqa: PTH120
    attach()
    status = 0
    try:
        kept = runpy.run_path(arguments[0], run_name="__main__")  # noqa: F841
    except SystemExit as error:
        status = error.code or 0
    except Exception:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    sys.modules["warm_start"] = sys.modules["__main__"]
    serve()
