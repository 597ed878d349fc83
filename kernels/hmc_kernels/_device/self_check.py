"""Checks a kernel against the reference on the CPU, with a small call of the same form as the one at hand."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from hmc_kernels import _reference
from hmc_kernels._device.kernels import Kernel
from hmc_kernels._device.operands import map_tensors, tensors_in
from hmc_kernels._device.samples import SAMPLERS
from hmc_kernels._keys import Keys
from hmc_kernels._layout import is_transposed
from hmc_kernels._low_rank import LowRank
from hmc_kernels._packed import Packed

#: The relative L2 error that is allowed, by the narrowest dtype of a call.
_TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-3}
#: Samples hold values near 1. A result far below that is zero by cancellation, and has no relative error.
_SMALLEST_NORM = 1e-2


def _form(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.dtype, value.ndim > 1 and is_transposed(value)
    if isinstance(value, Keys):
        return value.rows.dtype, _form(value.indices), value.values
    if isinstance(value, Packed | LowRank):
        return tuple(_form(getattr(value, field.name)) for field in dataclasses.fields(value))
    return tuple(map(_form, value)) if isinstance(value, tuple | list) else value


def form_of(function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """What a sample has in common with the call: dtypes, layouts, options, operands and widths."""
    return _form(args), tuple(kwargs), SAMPLERS[function].sizes(*args, **kwargs)


def own_dtypes(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Keeps autocast from changing the products inside a kernel."""
    active = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else contextlib.nullcontext()


def is_out_of_memory(error: Exception) -> bool:
    """That is no fault of the kernel, and the reference would need more. torch_npu says it in words."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def describe(error: Exception) -> str:
    lines = [line.strip() for line in str(error).strip().splitlines() if line.strip()]
    said = " ... ".join(dict.fromkeys(lines[:1] + lines[-1:]))
    return f"failed with {type(error).__name__}: {said[:300]}"


def relative_error(got: Tensor, want: Tensor) -> float:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return torch.inf
    if want.element_size() == 1:
        got, want = got.view(torch.uint8), want.view(torch.uint8)
    if not want.is_floating_point():
        return 0.0 if torch.equal(got, want) else torch.inf
    got, want = got.float(), want.float()
    difference = (got - want).masked_fill_(got == want, 0).norm().nan_to_num(torch.inf)
    return float(difference) / max(float(want.nan_to_num(0, 0, 0).norm()), _SMALLEST_NORM)


def fault_of(
    function: str,
    kernel: Kernel,
    device: torch.device,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    fault_from: Callable[[Exception], str],
) -> str | None:
    """What is wrong with the kernel, in words that follow "its kernel"."""
    if device.type == "meta":
        return None
    with torch.no_grad(), torch.device("cpu"), own_dtypes(device), own_dtypes(torch.device("cpu")):
        sample = SAMPLERS[function].sample(*args, **kwargs)
        if reason := kernel.limit(*sample.args, **sample.kwargs):  # a refusal by the device may be fatal
            return f"cannot take the self-check's call: {reason}"
        try:
            own_args, own_kwargs = map_tensors(lambda t: t.to(device, copy=True), sample[:2])
            returned = kernel.run(*own_args, **own_kwargs)
            got = sample.read(*map_tensors(Tensor.cpu, (returned, own_args, own_kwargs)))
        except Exception as error:
            return fault_from(error)
        want = sample.read(getattr(_reference, function)(*sample.args, **sample.kwargs), *sample[:2])
        tolerance = max(sample.tolerance, *(_TOLERANCE.get(t.dtype, 0) for t in tensors_in(sample.args)))
        if torch.backends.cuda.matmul.fp32_precision == "tf32":  # the user has allowed narrower products
            tolerance = max(tolerance, _TOLERANCE[torch.bfloat16])
        return judge(got, want, tolerance)


def judge(got: list[Tensor], want: list[Tensor], tolerance: float) -> str | None:
    worst = max(relative_error(*pair) for pair in zip(got, want, strict=True))
    if worst <= tolerance:
        return None
    return f"failed the self-check, with an error of {worst:.2g} where {tolerance:g} is allowed"
