"""Each private or changing name that the observer uses still does what it is used for."""

import inspect
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

from trainmem import privacy
from trainmem.observe.compat import python, pytorch
from trainmem.observe.discovery.access_paths import label
from trainmem.observe.patches import Patches


class Outer:
    def method(self):
        def inner():
            pass

        return inner


def test_qualified_names_agree_with_pythons_own():
    for function in (Outer.method, Outer().method(), test_qualified_names_agree_with_pythons_own):
        code = function.__code__
        assert python.qualified_name(code) == function.__qualname__
        assert (
            python._names_in(__file__)[code.co_name, code.co_firstlineno] == function.__qualname__
        )


def test_a_local_variable_can_be_set():
    step = 1
    python.set_local(sys._getframe(), "step", 2)
    assert step == 2


def test_loop_variables():
    def loops():
        for epoch in range(2):
            for step in range(epoch):
                print(step)

    first = inspect.getsourcelines(loops)[1]
    assert python.loop_variables(loops.__code__) == {first + 1: "epoch", first + 2: "step"}


def test_module_calls_and_native_writers_can_be_hooked(tmp_path):
    patches, seen = Patches(), []
    patches.before(*pytorch.MODULE_CALL, lambda module, **named: seen.append(list(named)))
    for owner, name in pytorch.NATIVE_WRITERS:
        patches.before(owner, name, lambda _, file, *rest, **named: seen.append(file))
    try:
        nn.Identity()(input=1)
        torch.save(1, tmp_path / "a.pt")
    finally:
        patches.undo()
    assert seen == [["input"], str(tmp_path / "a.pt")]


def test_tracing_is_noticed():
    seen = []
    torch.vmap(lambda x: seen.append(pytorch.is_traced()) or x)(torch.ones(1))
    assert (seen, pytorch.is_traced()) == ([True], False)


def test_an_overflow_is_noticed():
    weight = nn.Parameter(torch.ones(1))
    optimizer, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler("cpu")
    for factor in (1.0, torch.inf):
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        assert any(pytorch.overflow_flags(scaler, optimizer)) == (factor == torch.inf)
        scaler.update()


def test_a_modules_direct_tensors():
    norm = nn.BatchNorm1d(2)
    parameters, buffers = pytorch.direct_tensors([norm])
    assert list(map(id, [*parameters, *buffers])) == list(
        map(id, norm.state_dict(keep_vars=True).values())
    )


def test_a_loaders_iterator():
    rows = [1, 2]
    iterator = iter(DataLoader(rows))
    assert isinstance(iterator, pytorch.LoaderIterator) and pytorch.dataset_of(iterator) is rows
    assert not pytorch.has_yielded(iterator)
    next(iterator)
    assert pytorch.has_yielded(iterator)


def test_lightnings_loader_is_named_by_its_public_property():
    steps = ("fit_loop", "_combined_loader", "_iterables", "generator")
    privacy.allow(steps)
    way = ("__main__", ("name", "trainer"), *(("attribute", step) for step in steps))
    assert label(way) == "trainer.train_dataloader.generator"
