"""A second device for the tests, whose tensors keep their data on the CPU.

Importing this registers the device for the whole process, so only the `check_*.py` files do, which
`test_placement.py` runs in a process of their own. It uses private parts of torch, and says
nothing about a real accelerator's speed or kernels.
"""

import threading
import weakref
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
torch.autograd.set_multithreading_enabled(False)

DEVICE = torch.device("sim:0")
# `reads` counts the transfers that would make the CPU wait, and `allocated` the bytes ever taken.
# `held` is the bytes in use now, and `peak` the most that were.
# `readers` are the threads that made those transfers, and `bytes_read` is what they moved.
status = SimpleNamespace(
    reads=0, readers=set(), bytes_read=0, allocated=0, held=0, peak=0, has_float64=True
)

_aten = torch.ops.aten
_CROSS_DEVICE = {_aten.copy_, _aten.index, _aten.index_put_, _aten._index_put_impl_}
_BLOCKING = {_aten._local_scalar_dense, _aten.equal, _aten.nonzero}


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64 and not status.has_float64:
            raise TypeError("The simulated device has no float64.")
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=DEVICE, **layout
        )
        made.host = host
        return made

    def __repr__(self):
        return f"Simulated({self.host})"

    def data_ptr(self):
        return self.host.data_ptr()

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Simulated(inner["host"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs, family = kwargs or {}, op.overloadpacket
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        strays = [tensor for tensor in given if tensor.ndim and not isinstance(tensor, cls)]
        if strays and family not in _CROSS_DEVICE:
            raise RuntimeError(f"{op} got tensors on two devices, sim and cpu.")
        leaves_device = torch.device(kwargs.get("device") or DEVICE).type == "cpu" or (
            family is _aten.copy_ and not isinstance(args[0], cls)
        )
        if leaves_device or family in _BLOCKING:
            status.reads += 1
            status.readers.add(threading.get_ident())
            status.bytes_read += _on_host(given[-1]).nbytes
        result = op(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
        if leaves_device:
            return result
        changed = {id(t.host): t for t in given if isinstance(t, cls) and op._schema.is_mutable}

        def wrapped(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) in changed:
                return changed[id(value)]
            return cls(value) if op.is_view else _allocated(value)

        return tree_map(wrapped, result)


def _on_host(value):
    if isinstance(value, Simulated):
        return value.host
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _hold(change):
    status.held += change
    status.peak = max(status.peak, status.held)


def _allocated(host):
    status.allocated += host.nbytes
    _hold(host.nbytes)
    weakref.finalize(host.untyped_storage(), _hold, -host.nbytes)
    return Simulated(host)


def _empty(size, dtype=None, memory_format=None, **_):
    return _allocated(torch.empty(size, dtype=dtype, memory_format=memory_format))


def _empty_strided(size, stride, dtype=None, **_):
    return _allocated(torch.empty_strided(size, stride, dtype=dtype))


def _copy_from(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("empty.memory_format", _empty, "PrivateUse1")
_kernels.impl("empty_strided", _empty_strided, "PrivateUse1")
_kernels.impl("_copy_from", _copy_from, "PrivateUse1")
