"""What a module carries once `patch_model` has looked at it."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hmc_kernels._interface import (
    FLOATS,
    PLAIN_TENSORS,
    DiskTensor,
    Matmul,
    has_fused_kernel,
    interception,
    warn_once,
)
from hmc_patches.compat.torch import FAKE_TENSORS, has_global_hooks
from hmc_patches.core.marks import Mark
from hmc_patches.core.weights import Quantization

PATCH = "_hmc_patch"
SKIPPED = "_hmc_skipped"  # a reason, as a plain string
KIND = "_hmc_kind"  # its name, kept because a parametrization or FSDP renames the module's class
_READABLE = (*PLAIN_TENSORS, *FAKE_TENSORS, DiskTensor)
Options = TypeVar("Options")
Detail = TypeVar("Detail")
Forward = Callable[..., Any]
#: What one call of `patch_model` has learned from its probes, under keys that each kind of module chooses.
Probed = dict[object, Any]


class UnsupportedError(Exception):
    """Why a module stays stock."""


@dataclass(frozen=True)
class Patch(Mark, Generic[Detail]):
    """It is pickled with its module, so it names a row of the table and does not hold one."""

    backend: str
    detail: Detail = None  # type: ignore[assignment]  # what the kind of module needs in order to run
    stock_config: PreTrainedConfig | None = None  # experts: the config that the module had
    mxfp8: bool = False  # linear layers and experts: their products are in MXFP8
    high_precision: str | None = None  # why they are not, where that was asked for
    int8_activations: bool = False  # for those of their weights that are packed as integers or FP4
    decoding: bool = False  # a whole model: its steps of a few tokens are one launch


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(PATCH)  # not getattr, which a wrapper passes on to what it wraps


def check_quantized(quantization: Quantization, backend: str, **fields: Any) -> Patch:
    """A quantized module has its own forward, which takes only the backend from its patch."""
    if quantization.unsupported_reason:
        raise UnsupportedError(
            f"its weights are packed, and are dequantized on each call: {quantization.unsupported_reason}"
        )
    return Patch(backend, **fields)


def backend_of(module: nn.Module) -> str:
    patch = vars(module).get(PATCH)
    return "auto" if patch is None else patch.backend


def rounds_to_int8(module: nn.Module) -> bool:
    patch = vars(module).get(PATCH)
    return patch is not None and patch.int8_activations


def is_readable(tensor: Tensor) -> bool:
    return type(tensor) in _READABLE and tensor.dtype in FLOATS and tensor.layout is torch.strided


def tensor_unsupported_reason(name: str, tensor: Tensor) -> str | None:
    """Why a float kernel must not read this tensor: another library has quantized or sharded it."""
    if type(tensor) not in _READABLE:
        return f"{name} is a {type(tensor).__name__}, not a plain tensor"
    if tensor.dtype not in FLOATS:
        return f"{name} is packed as {tensor.dtype}"
    if tensor.layout is not torch.strided:
        return f"{name} has the layout {tensor.layout}"
    return None


def require_readable(tensors: Iterable[tuple[str, Tensor]]) -> None:
    for name, tensor in tensors:
        if reason := tensor_unsupported_reason(name, tensor):
            raise UnsupportedError(reason)


_has_fused_kernel = torch.compiler.assume_constant_result(has_fused_kernel)


def is_fused(kernel: str, backend: str, x: Tensor, matmul: Matmul | None = None) -> bool:
    """Whether a dense layer has a fused kernel for `x`. Without one, stock's code runs."""
    device_type = "cpu" if x.is_cpu else x.device.type
    return _has_fused_kernel(kernel, backend, device_type, x.dtype, matmul) and not is_intercepted()


def is_fused_elementwise(kernel: str, backend: str, x: Tensor) -> bool:
    """`is_fused` for an elementwise kernel, which "auto" takes only where `x` repays the call.

    On an accelerator a small one is bound by the host, which takes longer for our call than for stock's few
    operators. And where a decoding step is compiled, those are fused with their neighbours.
    """
    return (x.is_cpu or backend != "auto" or x.numel() >= 1 << 20) and is_fused(kernel, backend, x)


def is_intercepted() -> bool:
    """Whether a layer without children must run on torch's own operators now. If so, it warns."""
    return _warn_all_stock(interception())


def global_unsupported_reason() -> str | None:
    """Why no kernel may do the work of a module and its children now, whichever module it is."""
    return interception() or ("there is a hook on all modules" if has_global_hooks() else None)


def needs_stock() -> bool:
    """Whether there is a `global_unsupported_reason`. If so, it warns."""
    return _warn_all_stock(global_unsupported_reason())


def _warn_all_stock(reason: str | None) -> bool:
    if reason:
        warn(f"patched modules are running transformers' own code: {reason}")
    return reason is not None


@functools.lru_cache(maxsize=1024, typed=True)
def _shared(options: Any, **switches: Any) -> Any:
    return options(**switches)


def make(options: type[Options], **switches: Any) -> Options:
    """`options(**switches)`. Checking the same switches for each decoded token would slow it."""
    return options(**switches) if torch.compiler.is_compiling() else _shared(options, **switches)  # type: ignore[arg-type]


def warn(message: str) -> None:
    if not torch.compiler.is_compiling():
        warn_once(message)


def warn_stock(module: nn.Module, reason: str) -> None:
    warn(f"{type(module).__name__} is running transformers' own code: {reason}")
