"""A GPU that only counts: models run on meta tensors, on the paths that they take on an H100.

Each operator and each Triton kernel is one launch, which moves each of its operands once. That is the least
that it can, on both sides: a product reads its operands several times, mostly from the cache.
"""

import collections
import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hmc_kernels._backends import triton
from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._backends.device.toolkit import Toolkit
from hmc_kernels._core import dispatch
from hmc_kernels._core.records import tensors_in

#: Their results' shapes follow from values. Each has what stands in for it.
_WAITING: dict[str, Callable[..., Any]] = {
    "_local_scalar_dense": lambda x: True if x.dtype == torch.bool else 1,
    "equal": lambda *_: True,
    "nonzero": lambda x: x.new_empty(1, x.ndim, dtype=torch.int64),
    "bincount": lambda x, weights=None, minlength=0: x.new_empty(minlength, dtype=torch.int64),
}
#: They read as much of their first operand as they give.
_GATHERS = ("embedding", "gather", "index", "index_select", "nll_loss_forward")
#: They only write their first operand, or read nothing of it but its shape.
_WRITERS = ("copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "nll_loss_backward")
#: They refuse the meta device.
_AUTOCAST = ("autocast", "is_autocast_enabled")


def _bytes(tensor: Tensor) -> int:
    """An expanded axis is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)
    return torch.Size(sizes).numel() * tensor.element_size()


def _on_device(*values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_meta]


class Counts(TorchDispatchMode):
    """
    Attributes:
        launches, bytes: By the name of each operator and kernel.
        waits: What each was, and the innermost frames outside torch that led to it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._inside = False
        self.launches, self.bytes = collections.Counter[str](), collections.Counter[str]()
        self.waits: list[tuple[str, list[traceback.FrameSummary]]] = []

    def note(self, name: str, moved: int) -> None:
        self.launches[name] += 1
        self.bytes[name] += moved

    def wait(self, what: str) -> None:
        others = str(Path(torch.__file__).parent), __file__
        self.waits.append((what, [f for f in traceback.extract_stack() if not f.filename.startswith(others)]))

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        plain = [arg for arg in args if type(arg).__name__ != "TensorDescriptor"]  # each repeats an operand
        operands = [_bytes(tensor) for tensor in tensors_in(plain)]
        again = max(operands) if kernel.__name__ == "_cross_entropy" else 0  # it reads the logits twice
        if 0 not in grid:
            self.note(kernel.__name__, sum(operands) + again)

    def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator._opname, kwargs or {}
        if operator.namespace == "hmc":  # its fake kernel would run, for meta tensors
            with self, mock.patch.object(self, "_inside", True):
                return torch._library.custom_ops.OPDEFS[f"hmc::{name}"]._init_fn(*args, **kwargs)
        with self:  # inside our operators, torch has not yet taken composite ones apart
            if self._inside and (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        inputs = _on_device(args, {key: value for key, value in kwargs.items() if key != "out"})
        if name in _WAITING and inputs:
            self.wait(name)
            return _WAITING[name](*args, **kwargs)
        if name == "_to_copy" and inputs and kwargs.get("device") == torch.device("cpu"):
            self.wait("a copy to the host")
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        fills = name.startswith("index_put") and not args[2].ndim  # torch makes that a masked_fill
        if (
            name.startswith("index")
            and not fills
            and any(index.dtype == torch.bool for index in _on_device(args[1]))
        ):
            self.wait("indexing by a mask")
        outputs = _on_device(result := operator(*args, **kwargs))
        if outputs and any(isinstance(x, Tensor) and x.is_cpu and x.ndim for x in tree_leaves(args)):
            self.wait("a copy from the host")
        if outputs and not (operator.is_view or "empty" in name or name.endswith("_view")):
            read, written = [_bytes(x) for x in inputs], sum(map(_bytes, outputs))
            if name in _GATHERS:
                read[0] = min(read[0], written)
            elif name in _WRITERS or name.startswith("new_") or kwargs.get("beta") == 0:
                read[name == "nll_loss_backward"] = 0
            elif name.startswith(("index_", "scatter")) and name.endswith("_"):
                read[0] = written = min(written, read[-1])
            self.note(name, sum(read) + written)
        return result


def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    """On meta tensors torch would take its unfused one."""
    heads = (
        query[..., :1].expand(*query.shape[:3], value.shape[3]) if value.shape[3] != query.shape[3] else query
    )
    return torch.ops.aten._scaled_dot_product_flash_attention(heads, key, value)[0]


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """Meta tensors then stand for a GPU's. Counting starts when the result is entered."""
    from hmc_kernels._backends.triton import launch

    counts = Counts()

    def from_python(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(make)
        def made(*args: Any, **kwargs: Any) -> Tensor:
            data = args[-1] if make.__name__ == "new_tensor" else args[0]
            if (tensor := make(*args, **kwargs)).is_meta and not isinstance(data, Tensor):
                counts.wait("a copy from the host")
            return tensor

        return made

    def as_on_a_cpu(function: Any) -> Any:
        return lambda device_type="cpu", *args, **kwargs: function("cpu", *args, **kwargs)

    backend = DeviceBackend("triton", lambda: Toolkit(triton.all_kernels(), ("meta",), ()))
    with (
        mock.patch.dict(dispatch.BACKENDS, triton=backend),
        mock.patch.dict(dispatch.FOR_DEVICE, meta="triton"),
        mock.patch.multiple(
            launch, launch=counts.launch, properties=lambda _: launch.Properties(232448, 132, 90)
        ),
        mock.patch.multiple(torch, tensor=from_python(torch.tensor), as_tensor=from_python(torch.as_tensor)),
        mock.patch.multiple(torch, **{name: as_on_a_cpu(getattr(torch, name)) for name in _AUTOCAST}),
        mock.patch.object(Tensor, "new_tensor", from_python(Tensor.new_tensor)),
        mock.patch.object(functional, "scaled_dot_product_attention", _flash_attention),
    ):
        dispatch.choose.cache_clear()
        try:
            yield counts
        finally:
            dispatch.choose.cache_clear()
