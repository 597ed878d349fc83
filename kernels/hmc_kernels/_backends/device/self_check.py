"""Checks a kernel against the reference on the CPU, with a small call of the same form as the one at hand."""

import contextlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends.device.toolkit import DeviceKernel
from hmc_kernels._core.compare import SAMPLE_FLOOR, TOLERANCE, Error, errors, movable, tolerance_of
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.kernel import Kernel, Out, operands
from hmc_kernels._core.keys import Keys
from hmc_kernels._core.quantized import QuantizedWeight
from hmc_kernels._core.records import Record, fields_of, map_tensors, tensors_in
from hmc_kernels._core.strides import has_experts_innermost, is_transposed


def _form(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        transposed = value.ndim > 1 and is_transposed(value)
        return value.dtype, transposed, value.ndim == 3 and has_experts_innermost(value)
    if isinstance(value, Keys):  # the rest counts tokens and sequences, of which a sample has its own
        return _form(value.rows), _form(value.indices), value.values
    fields = fields_of(type(value))
    return tuple(_form(getattr(value, field.attribute)) for field in fields) if fields else value


def cache_key(call: Kernel[Out], out: Out) -> Hashable:
    """What a sample has in common with the call: dtypes, layouts, options, operands and widths."""
    return _form(call), _form(out), call.sample_sizes()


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


def _differ(one: object, other: object) -> bool:
    pairs = zip(tensors_in(one), tensors_in(other), strict=True)
    return not all(torch.equal(movable(left), movable(right)) for left, right in pairs)


def _quantized(out: Record) -> list[QuantizedWeight]:
    return [value for _, value in operands(out) if isinstance(value, QuantizedWeight)]


def fault_of(
    kernel: DeviceKernel, call: Kernel[Out], out: Out, fault_from: Callable[[Exception], str]
) -> str | None:
    """What is wrong with the kernel, in words that follow "its kernel"."""
    device = call.like().device
    if device.type == "meta":
        return None
    with torch.no_grad(), torch.device("cpu"), own_dtypes(device), own_dtypes(torch.device("cpu")):
        sample, want = kernel.sample(call, out, Draw())
        if reason := kernel.unsupported_reason(sample, want):  # a refusal by the device may be fatal
            return f"cannot take the self-check's call: {reason}"
        try:
            own, got = map_tensors(lambda t: t.to(device, copy=True), (sample, want))
            kernel.run(own, got)
            own, got = map_tensors(Tensor.cpu, (own, got))
        except Exception as error:
            return fault_from(error)
        if _differ(own, sample):
            return "failed the self-check: it changed one of its inputs"
        kernel.reference(sample, want)
        allowed = tolerance_of(sample, want)
        if allowed and torch.backends.cuda.matmul.fp32_precision == "tf32":
            allowed = max(allowed, TOLERANCE[torch.bfloat16])  # the user has allowed narrower products
        # Codes that were rounded from a product may differ by a step. Such a call has a tolerance of its own.
        if not sample.tolerance() and _differ(_quantized(got), _quantized(want)):
            return "failed the self-check: its codes or scales are not the reference's"
        found = errors(sample, got, want, allowed, SAMPLE_FLOOR).values()
        return judge((*found, *sample.sample_errors(got, want, allowed)), allowed)


def judge(found: Iterable[Error], allowed: float) -> str | None:
    worst = max((error for error in found if error.wrong), key=lambda error: error.relative, default=None)
    return worst and f"failed the self-check, with an error of {worst.text} where {allowed:g} is allowed"
