"""The private names of torch that this package uses, and what older releases have only under another name.

Where one is gone, `interception` says so, which keeps patched modules on transformers' own code.
"""

import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hmc_kernels._options import require
from hmc_kernels._versions import release

PLAIN_TENSORS = (Tensor, nn.Parameter)
#: Whether this torch has each name.
PRIVATE_NAMES: dict[str, bool] = {}


def _private(name: str, otherwise: Any = lambda *_: False) -> Any:
    try:
        found, PRIVATE_NAMES[name] = pkgutil.resolve_name(f"torch.{name}"), True
    except (AttributeError, ImportError):
        found, PRIVATE_NAMES[name] = otherwise, False
    return found


_count_dispatch_modes: Callable[[], int] = _private("_C._len_torch_dispatch_stack")
_dispatch_modes = _private("utils._python_dispatch._get_current_dispatch_mode_stack", list)
_has_function_mode: Callable[[], bool] = _private("_C._is_torch_function_mode_enabled")
_function_modes = _private("overrides._get_current_function_mode_stack", list)
DispatchMode: Any = _private("utils._python_dispatch.TorchDispatchMode", object)
_DefaultDevice: type = _private("utils._device.DeviceContext", type(None))
_has_transform: Callable[[], bool] = _private("_C._are_functorch_transforms_active")
_is_wrapped: Callable[[Tensor], bool] = _private("_C._functorch.is_functorch_wrapped_tensor")
_is_profiling: Callable[[], bool] = _private("_C._autograd._profiler_enabled")
_is_tracing: Callable[[], bool] = _private("_C._is_tracing")
_private("autograd.forward_ad._current_level")
_MISSING = next((name for name, found in PRIVATE_NAMES.items() if not found), None)

# The rest have a substitute that is only slower.
#: Compiled models allocate with this, which skips the dispatcher.
empty_on_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _private(
    "_C._dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)
assert_async: Callable[[Tensor, str], None] = _private("_assert_async", require)
#: It changes whenever the dictionary does.
dict_version: Callable[[dict[Any, Any]], object] = _private(
    "_C._dynamo.guards.dict_version", lambda _: object()
)
_storage_use_count: Callable[[int], int] = _private("_C._storage_Use_Count", lambda _: 0)
_TensorGuards = _private("_C._dynamo.guards.TensorGuards", None)
# Only max_resident needs these.
NO_TORCH_FUNCTION: Any = _private("_C._disabled_torch_function_impl")
#: `torch.compiler.disable`, without importing the compiler.
not_compiled: Any = _private("_disable_dynamo", lambda function: function)
_make_wrapper = _private("Tensor._make_wrapper_subclass")


def make_wrapper(cls: type, like: Tensor, requires_grad: bool) -> Any:
    """An instance on the CPU that has no storage, and whose operators go to the class."""
    layout = like.shape, like.stride(), like.storage_offset()
    return _make_wrapper(cls, *layout, dtype=like.dtype, device="cpu", requires_grad=requires_grad)


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that one of the dispatcher's operators changes."""
    given = dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | dict(kwargs)
    written = (
        given.get(one.name) for one in op._schema.arguments if one.alias_info and one.alias_info.is_write
    )
    return [one for value in written for one in (value if isinstance(value, list | tuple) else [value])]


def same_layouts(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """Tells whether they still have their present dtypes, shapes and strides."""
    tensors = list({id(x): x for x in tensors}.values())  # torch's guard refuses one that comes twice
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    if _TensorGuards is None:
        layouts = [(x.dtype, x.shape, x.stride()) for x in tensors]
        return lambda: layouts == [(x.dtype, x.shape, x.stride()) for x in tensors]
    guards = _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return functools.partial(guards.check, *tensors)


class TransparentMode(TorchFunctionMode):
    """A mode of ours, under which patched modules still run on our kernels."""


def storage_users(tensor: Tensor) -> int:
    """It grows by one with each view that is alive. It is 0 where torch does not tell."""
    return _storage_use_count(getattr(tensor.untyped_storage(), "_cdata", 0))


def _has_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", -1) >= 0


def _function_mode() -> str | None:
    """A default device is a mode too, but changes no result."""
    others = (mode for mode in _function_modes() if not isinstance(mode, _DefaultDevice | TransparentMode))
    return next((type(mode).__name__ for mode in others), None)


def needs_dispatcher() -> bool:
    """Whether a compiler, tracer, transform or profiler needs to see operators."""
    return (
        torch.compiler.is_compiling()
        or _MISSING is not None
        or _count_dispatch_modes() > 0
        or _has_transform()
        or _is_profiling()
        or _is_tracing()
        or _has_forward_mode()
        or (_has_function_mode() and _function_mode() is not None)
    )


def interception() -> str | None:
    """What is on that works only on torch's own operators, and would miss or refuse ours."""
    if _MISSING:
        return f"this torch has no torch.{_MISSING}: pip install --upgrade hmc_hf, or 'torch<=2.13'"
    if _has_transform():
        return "a torch.func transform is on"
    if _has_forward_mode():
        return "forward-mode differentiation is on"
    if torch.compiler.is_compiling():
        return None
    if _has_function_mode() and (name := _function_mode()):
        return f"the TorchFunctionMode {name} is on"
    if _count_dispatch_modes() and any(
        type(m).__module__ == "torch.utils.flop_counter" for m in _dispatch_modes()
    ):
        return "FlopCounterMode is on"
    return None


def is_transformed(tensor: Tensor) -> bool:
    """Whether it may carry a derivative that is not autograd's. torch would drop a tangent without a word."""
    if (
        not (_has_forward_mode() or _has_transform())
        or not tensor.is_floating_point()
        or tensor.itemsize == 1
    ):
        return False
    if not _has_forward_mode():
        return tensor.requires_grad and _is_wrapped(tensor)
    return _is_wrapped(tensor) or forward_ad.unpack_dual(tensor).tangent is not None


def is_before(version: str) -> bool:
    return release(torch.__version__) < release(version)


def cpu_capabilities() -> Mapping[str, object]:
    if hasattr(torch.cpu, "get_capabilities"):  # from 2.11
        return torch.cpu.get_capabilities()
    amx = torch.cpu._is_amx_tile_supported()  # every processor with AMX has its BF16, and AVX-512 FP16
    return {"amx_bf16": amx, "avx512_fp16": amx, "amx_fp16": torch.cpu._is_amx_fp16_supported()}


def grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    multiply = getattr(functional, "grouped_mm", None) or torch._grouped_mm  # public from 2.10
    return multiply(left, right, offs=ends)
