"""Where a value that differs after the load would act, read from the script's source.

Each case runs twice within this process, up to its second pass: as the reference, and as a resume
that has lost something. A thread keeps pytest's own frames out of sight.
"""

import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import pytest

from trainmem.audit.inside.actions.describe import all_described
from trainmem.audit.inside.actions.differences import Differences
from trainmem.audit.inside.actions.outlook import Outlook
from trainmem.launch.process.store import Snapshot
from trainmem.observe.discovery.access_paths import Scope
from trainmem.observe.discovery.live import Live, surveyed
from trainmem.observe.fingerprint import take
from trainmem.state.values import copied

SCRIPT = """\
import copy, functools, itertools, math, random, time, torch
model = torch.nn.Linear(2, 1)
torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
{before}
start()
{moved}
for step in range(10, 100):
    loss = here(model(torch.ones(2)))
{body}
    loss.backward()
    optimizer.step()
{after}
"""


class Arrived(Exception):
    pass


@pytest.fixture
def outlook(tmp_path, monkeypatch):
    def run(before, moved, body, after=""):
        file = tmp_path / "job.py"
        indented = textwrap.indent(body, "    ")
        file.write_text(SCRIPT.format(before=before, moved=moved, body=indented, after=after))
        kept = {}

        def start():
            kept.setdefault("at_start", take(surveyed()))

        def keep(_):
            kept["snapshot"] = Snapshot.of(surveyed(), kept["at_start"])
            kept["snapshot"].values = copied(kept["snapshot"].values)
            raise Arrived

        def look(_):
            snapshot = kept["snapshot"]
            differences = Differences(Live(snapshot.layout, Scope()), snapshot)
            seen = Outlook(differences, None, SimpleNamespace(log=print, note=pytest.fail))
            raise Arrived(seen.of(all_described(differences)), seen.untested())

        for resume, here in ((False, keep), (True, look)):
            module = ModuleType("job")
            vars(module).update(__file__=str(file), resume=resume, start=start, here=here)
            monkeypatch.setitem(sys.modules, "job", module)
            with ThreadPoolExecutor(1) as pool:
                error = pool.submit(exec, compile(file.read_text(), file, "exec"), vars(module))
            if not isinstance(error.exception(), Arrived):
                raise error.exception()
        suspects, untested = error.exception().args
        reached = {s.path.removeprefix("job."): s.reach and s.reach.sink for s in suspects}
        return reached, [suspect.path.removeprefix("job.") for suspect in untested]

    return run


LOST = "x = 0 if resume else 7"
METER = "class Meter:\n    n = 0\n    def add(self):\n        self.n += 1\n        return self.n\n"


@pytest.mark.parametrize(
    ("body", "sink"),
    [
        ("x += 1\nprint(x, f'{x / 2}')", None),
        ("x = step\nloss = loss * x", None),
        ("if step > 50:\n    x = 1\nloss = loss * x", "training"),
        ("y = [x + 1]\nif step > 50:\n    loss = loss * y[0]", "training"),
        ("a, b = x, 1\nprint(a)\nloss = loss * b", None),
        ("for group in optimizer.param_groups:\n    group['lr'] = x", "training"),
        ("torch.nn.utils.clip_grad_norm_(model.parameters(), x)", "training"),
        ("x += 1\nif x > 9:\n    break", "training"),
        ("x += 1\nif x > 9:\n    model.eval()\n    print(model(torch.ones(2)))", None),
        ("x += 1\nif x % 7 == 0:\n    optimizer.zero_grad()", None),
        ("x += 1\nif x % 5 == 0:\n    optimizer.zero_grad()", "branch"),
        ("if loss < x:\n    x = loss\n    torch.save(model.state_dict(), 'best')", "save"),
        ("torch.save({'x': x}, 'last')", None),
        ("if False and x:\n    break", None),
        ("def scaled(v, by=2):\n    return v * by\nloss = scaled(loss, by=x)", "training"),
        ("def shown(v, other):\n    print(other)\n    return v\nloss = shown(loss, x)", None),
    ],
)
def test_a_plain_value(outlook, body, sink):
    assert outlook("x = 0", LOST, body)[0]["x"] == sink


@pytest.mark.parametrize(
    ("before", "moved", "body", "path", "sink"),
    [
        (METER + "m = Meter()", "resume or m.add()", "print(m.add())", "m.n", None),
        (METER + "m = Meter()", "resume or m.add()", "loss = loss / m.add()", "m.n", "training"),
        ("t = time.time()", "t = time.time()", "if time.time() - t > 9:\n    break", "t", None),
        ("log = []", "resume or log.append(1.)", "log.append(2.)\nloss *= log[-1]", "log", None),
        (
            "log = []",
            "resume or log.append(1.)",
            "log.append(2.)\nloss *= log[0]",
            "log",
            "training",
        ),
        ("g = random.Random(0)", "resume or g.random()", "print(g.random())", "g", None),
        ("g = random.Random(0)", "resume or g.random()", "loss *= g.random()", "g", "training"),
        (
            "g = random.Random(0)",
            "resume or g.random()",
            "g.seed(1)\nloss *= g.random()",
            "g",
            None,
        ),
        ("i = iter(range(99))", "resume or next(i)", "loss *= next(i)", "i", "training"),
        (
            "cache = {}",
            "resume or cache.update({1: 1})",
            "if step not in cache:\n    cache[step] = math.sqrt(step)\nloss *= cache[step]",
            "cache",
            None,
        ),
        (
            "counts = {}",
            "resume or counts.update({1: 1})",
            "if step not in counts:\n    counts[step] = 0\ncounts[step] += 1\nloss *= counts[step]",
            "counts",
            "training",
        ),
        (
            "def rate(t, total):\n    return min(1, 2 - t / total)\n"
            "f = functools.partial(rate, total=50 if resume else 99)\n"
            "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, f)",
            "",
            "scheduler.step()",
            "f.keywords['total']",
            "schedule",
        ),
    ],
)
def test_values_in_objects(outlook, before, moved, body, path, sink):
    assert outlook(before, moved, body)[0][path] == sink


@pytest.mark.parametrize(
    ("body", "sink"),
    [
        ("if step < first:\n    continue", None),
        ("print((step - first) / 2)", None),
        ("loss *= min(1, (step - first) / 50)", "training"),
        ("for i in range(20):\n    if i >= first:\n        optimizer.step()", "branch"),
    ],
)
def test_the_place_of_the_resume_is_meant_to_differ(outlook, body, sink):
    assert outlook("first = 10 if resume else 0", "", body)[0]["first"] == sink


@pytest.mark.parametrize(
    ("body", "untested"),
    [
        ("x += 1\nloss *= x\ntorch.save(model.state_dict(), 'last')", ["x"]),
        ("x += 1\nloss *= x\ntorch.save([model.state_dict(), x], 'last')", []),
        ("x += 1\nprint(x)\ntorch.save(model.state_dict(), 'last')", []),
        ("x += 1\nif x == 4:\n    x = 0\n    torch.save(model.state_dict(), 'last')", []),
    ],
)
def test_state_that_has_not_moved_yet(outlook, body, untested):
    assert outlook("x = 0", "", body)[1] == untested
