"""A stand-in for an accelerator, which computes on the CPU.

Like a GPU, it refuses to mix its tensors with the host's. It also counts each time that the host would have to wait.
Importing this registers it with torch for good, so do that in a process of its own.
"""

import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
_WAITING = {
    aten._local_scalar_dense,
    aten.item,
    aten.is_nonzero,
    aten.nonzero,
    aten.bincount,
    aten.equal,
    aten._unique2,
    aten.unique_dim,
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
waits = Counter()
"""By the file and line of the innermost caller in hf_icv or transformers."""


class _Backend(backend_registration._DummyBackendModule):
    def mem_get_info(self, device):
        return 2**33, 2**33

    def memory_reserved(self, device):
        return 0

    memory_allocated = memory_reserved

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend("standin", _Backend())
DEVICE = torch.device("standin", 0)


def _wait():
    frames = [
        frame for frame in traceback.extract_stack() if {"hf_icv", "transformers"} & {*Path(frame.filename).parts}
    ]
    if frames:
        waits[f"{'/'.join(Path(frames[-1].filename).parts[-3:])}:{frames[-1].name}"] += 1


def _is_ours(device):
    return device is not None and torch.device(device).type == DEVICE.type


class _Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.values_ = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, dict(kwargs or {}))


def _run(op, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    remote, target = any(isinstance(tensor, _Remote) for tensor in tensors), kwargs.get("device")
    if not remote and not _is_ours(target):
        return op(*args, **kwargs)
    kind, from_host = op.overloadpacket, any(not isinstance(tensor, _Remote) and tensor.dim() for tensor in tensors)
    stays = remote if target is None else _is_ours(target)
    if kind in (aten._to_copy, aten.copy_):
        stays = isinstance(args[0], _Remote) if kind is aten.copy_ else stays
        queued = kwargs.get("non_blocking") or (kind is aten.copy_ and args[2:] == (True,))
        if not stays or (from_host and not queued):
            _wait()
    elif kind in _INDEXING and isinstance(args[0], _Remote):
        if from_host or any(index is not None and index.dtype == torch.bool for index in args[1]):
            _wait()
    elif remote and from_host:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")
    elif kind in _WAITING:
        _wait()
    local_args, local_kwargs = tree_map(lambda x: x.values_ if isinstance(x, _Remote) else x, (args, kwargs))
    result = op(*local_args, **local_kwargs | ({} if target is None else {"device": "cpu"}))
    if not stays:
        return result
    result = tree_map(lambda x: _Remote(x) if isinstance(x, torch.Tensor) else x, result)
    return return_and_correct_aliasing(op, args, kwargs, result) if remote else result


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run(op, args, dict(kwargs or {}))


class _Literals(TorchFunctionMode):
    """torch makes a tensor of Python's values below the dispatcher, where this device has no kernels."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and _is_ours(kwargs.get("device")):
            return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if function is torch.Tensor.new_tensor and isinstance(args[0], _Remote):
            return torch.tensor(args[1]).to(args[0])
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], _Remote):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = (
                args[0],
                tuple(torch.tensor(p, dtype=torch.long) if isinstance(p, list) else p for p in parts),
                *args[2:],
            )
        return function(*args, **kwargs)


@contextmanager
def attached():
    # It has no random numbers of its own.
    generators = mock.patch(
        "torch.Generator", type("Generator", (), {"__new__": lambda *_, **__: torch._C.Generator()})
    )
    with generators, _Literals(), _Factories(), torch.autograd.set_multithreading_enabled(False):
        yield DEVICE
