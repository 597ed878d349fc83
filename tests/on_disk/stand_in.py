"""A stand-in for an accelerator: a device whose tensors hold CPU tensors, and refuse to mix with them.

Installing it changes the whole process.
"""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

DEVICE = "standin:0"
#: The shape of each tensor that has been copied to the device or from it.
crossed = []
aten = torch.ops.aten
_FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.scalar_tensor.default,
    aten.full.default,
)
_FACTORIES += (
    aten.zeros.default,
    aten.ones.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
)
_libraries = []


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, requires_grad=False):
        held = getattr(held, "held", held)
        layout = held.shape, held.stride(), held.storage_offset()
        made = cls._make_wrapper_subclass(
            cls, *layout, dtype=held.dtype, device=DEVICE, requires_grad=requires_grad
        )
        made.held = held
        return made

    def __init__(self, *args, **kwargs):
        pass

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs, tensors = dict(kwargs or {}), [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        is_mixed = any(not isinstance(x, OnDevice) and x.ndim for x in tensors)
        leaves = (target := kwargs.get("device")) is not None and target.type != "standin"
        if (is_mixed and op is aten.copy_.default) or (leaves and target.type == "cpu"):
            crossed.append(tuple(args[0].shape))
        elif is_mixed and op is not aten.index.Tensor:
            raise RuntimeError(f"{op} got tensors on two devices")
        if target is not None and not leaves:
            kwargs["device"] = torch.device("cpu")
        own = (
            {id(x.held if isinstance(x, OnDevice) else x): x for x in tensors}
            if op._schema.is_mutable
            else {}
        )
        args, kwargs = tree_map_only(OnDevice, lambda x: x.held, (args, kwargs))
        result = op(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda x: own.get(id(x), x if leaves else OnDevice(x)), result)


def _make(op, *args, **kwargs):
    return OnDevice(op(*args, **kwargs | {"device": "cpu"}))


def install():
    _setup_privateuseone_for_python_backend("standin")
    torch.accelerator.empty_cache = lambda: None  # it has no allocator
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for op in _FACTORIES:
        library.impl(op, functools.partial(_make, op), "PrivateUse1")
