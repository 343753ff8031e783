import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from trainmem.state.checksums import checksum, checksums
from trainmem.state.values import fingerprint


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("rows", [3, 300])
def test_checksums_see_one_bit_and_a_reordering(dtype, rows):
    values = (torch.randn(rows * 256 + 1) * 100).to(dtype)[1:].view(rows, 256)
    assert checksum(values) == checksum(values.clone()) == checksum(values.T.contiguous().T)
    assert checksum(values) != checksum(values.flip(0))
    for position in (0, values.nbytes // 2, -1):
        changed = values.clone()
        changed.view(-1).view(torch.uint8)[position] ^= 1
        assert checksum(changed) != checksum(values)


@dataclasses.dataclass(slots=True)
class Batch:
    x: object


class Graph:
    def __init__(self, n):
        self.nodes, self.made_at, self.itself = {"x": np.full(2, n)}, id(self), self


def looped(n):
    node = SimpleNamespace(n=n)
    node.parent = node
    return node


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"ab"[n]: 1},
        lambda n: [{n: 1}],
        lambda n: Batch(torch.full((2,), n)),
        lambda n: Batch(Batch("ab"[n])),
        lambda n: {id(kept := Graph(n)): kept},
        lambda n: [checksum({"ab"[n]: 1})],
        lambda n: (torch.float32, torch.float64)[n],
        looped,
    ],
)
def test_keys_and_the_content_of_objects_count(make):
    first, second, other = values = [make(0), make(0), make(1)]
    assert checksum(first) == checksum(second) != checksum(other)
    assert checksums(values) == list(map(checksum, values))


def test_the_first_part_is_the_checksum_of_format_1():
    plain = [torch.arange(20_000), torch.ones(2).bfloat16(), np.ones(2), None, "a", 0.5, {1, 2}]
    assert checksum(plain) == "858028d4996d6dec"
    assert checksum([checksum({"x": plain})]).startswith("14a6a4a5125cd5dc+")


@pytest.mark.parametrize("size", [0, 4, 10_000])
def test_a_checksum_leaves_the_storage_resizable(size):
    weight = torch.nn.Parameter(torch.ones(size))  # FSDP frees and refills such a storage
    checksum(weight), checksum(weight[::2]), fingerprint(weight)
    assert weight.untyped_storage().resize_(0).size() == 0


class Slotted:
    __slots__ = ("__dict__", "__hidden", "shown", "unset")

    def __init__(self):
        self.__hidden = torch.ones(2)
        self.shown = np.arange(3.0)
        self.plain = torch.zeros(1)

    def __getstate__(self):
        raise AssertionError("A checksum runs none of the object's code.")


def test_checksums_of_objects_are_the_same_on_every_python(monkeypatch):
    for kind in (Batch, Slotted):  # a checksum covers this name, which pytest chooses
        monkeypatch.setattr(kind, "__module__", "train")
    objects = [Batch(1), SimpleNamespace(a=2), Slotted(), object()]
    assert checksum(objects) == "e1b5ed926c39f5f3+8d09d5a088a1454d"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_sparse_tensor_has_the_checksum_of_the_dense_one(dtype):
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(-9, 9, (301, 211), generator=generator)
    dense = (values * (torch.rand(301, 211, generator=generator) < 0.1)).to(dtype)
    for sparse in (dense.to_sparse(), dense.to_sparse(1), dense.to_sparse_csr()):
        assert checksum(sparse) == checksum(dense)
    dense[300, 210] += 1
    assert checksum(sparse) != checksum(dense)
