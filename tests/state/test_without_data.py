"""Tensors whose storage was freed, as FSDP does, and the shards of a ShardedTensor."""

import pytest
import torch
import torch.distributed as dist
from records import ranks
from torch import Tensor, nn

from trainmem.state import values
from trainmem.state.checkpoints.encoding import Encoder, Unencodable
from trainmem.state.checksums import checksum, tensor_checksum, tensor_checksums
from trainmem.state.compare import difference, distance, identical, summary
from trainmem.state.in_place import address, laid_out_like, write_into
from trainmem.state.storage import PLACES, Place
from trainmem.state.values import byte_count, copied, fingerprint, local

SIZES = pytest.mark.parametrize("size", [1, 16, 20_000])


def freed(tensor: Tensor, kept_bytes: int = 0) -> Tensor:
    tensor.untyped_storage().resize_(kept_bytes)
    return tensor


class Wrapper(Tensor):
    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        raise NotImplementedError(op)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_of_every_kind_have_data():
    whole = [
        torch.ones(()),
        torch.ones(0),
        torch.ones(4)[4:],
        torch.ones(1).expand(9, 9),
        torch.ones(4, 6).T[1::2],
        nn.Parameter(torch.ones(2)),
        torch.eye(3).to_sparse(),
        torch.eye(3).to_sparse_csr(),
        torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        torch.quantize_per_tensor(torch.ones(8), 1.0, 0, torch.quint4x2),
        Wrapper(torch.ones(2)),
    ]
    assert [values.has_data(tensor) for tensor in whole] == [True] * len(whole)


def test_a_storage_that_ends_before_the_last_element_is_no_data():
    sparse = torch.eye(3).to_sparse()
    freed(sparse.values())
    lacking = [
        torch.ones(2, device="meta"),
        freed(torch.ones(2)),
        freed(torch.ones(8)[4:], kept_bytes=28),
        freed(torch.ones(8)[::2], kept_bytes=24),
        sparse,
        Wrapper(freed(torch.ones(2))),
        nn.UninitializedParameter(),
    ]
    assert [values.has_data(tensor) for tensor in lacking] == [False] * len(lacking)


@SIZES
def test_a_freed_tensor_has_the_checksum_of_a_meta_tensor(size):
    gone = freed(torch.ones(size + 4)[4:])
    meta = torch.ones(size, device="meta")
    assert tensor_checksums([gone]) == [tensor_checksum(gone)] == [tensor_checksum(meta)]
    assert checksum([gone]) == checksum([meta])
    assert fingerprint(gone) == fingerprint(meta) != fingerprint(torch.ones(size))


@SIZES
def test_a_freed_tensor_is_compared_and_copied_without_being_read(size):
    gone = freed(torch.ones(size + 4)[4:])
    whole = torch.ones(size)
    assert copied(gone).is_meta and identical(gone, copied(gone))
    assert not identical(gone, whole) and distance(gone, whole) is None
    assert difference(whole, gone).kind == "absent"
    assert summary(gone).endswith("whose memory was freed")
    assert laid_out_like(whole, gone).is_meta
    assert all(Place(name).copy(gone).is_meta for name in PLACES)


def test_nothing_is_written_into_or_from_a_freed_tensor():
    gone = freed(torch.zeros(8)[4:])
    whole = torch.ones(4)
    write_into(gone, whole)
    write_into(whole, gone)
    assert gone.untyped_storage().nbytes() == 0 and whole.eq(1).all()


def check_shards(folder, rank):
    from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor

    def sharded(rows_by_rank, fill):
        rows = rows_by_rank[dist.get_rank()]
        shards = [
            Shard.from_tensor_and_offsets(torch.full((1, 3), fill), [row, 0], rank) for row in rows
        ]
        return init_from_local_shards(shards, 2, 3)

    for rows_by_rank in ([[0], [1]], [[0, 1], []]):
        live = sharded(rows_by_rank, 0.0)
        ones = sharded(rows_by_rank, 1.0)
        shards = [shard.tensor for shard in live.local_shards()]
        assert byte_count(local(live)) == 12 * len(shards)
        assert address(live) == (shards[0].data_ptr() if shards else id(live))
        assert summary(live) == "float32 tensor of shape (2, 3)" and byte_count(live) == 24
        with pytest.raises(Unencodable, match="ShardedTensor"):
            Encoder({})(live)
        write_into(live, ones)
        assert all(shard.eq(1).all() for shard in shards)
        assert identical(live, copied(ones)) and checksum(live) == checksum(ones)
        if shards:
            freed(shards[-1])
            assert not values.has_data(live) and not identical(live, ones)

    spread = DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (2,)))
    assert values.has_data(spread)
    freed(local(spread))
    assert not values.has_data(spread) and identical(spread, copied(spread))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*ShardedTensor")
def test_a_sharded_tensor_stands_for_the_shards_of_this_rank(tmp_path):
    ranks.launch(check_shards, tmp_path, 2)
