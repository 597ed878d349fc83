"""Liger-Kernel's kernels, where it is installed. They have run on many GPUs, so they come before our own.

They are launched as ours are, on the call's own outputs. Liger's autograd functions are not used: they would
allocate, wait for the host, and overwrite a gradient that autograd may still need.
"""

import functools
import importlib
import importlib.util
import inspect
from typing import Any

import torch
import triton
from torch import Tensor

from hmc_kernels._backends.device.toolkit import DeviceKernel
from hmc_kernels._backends.triton import launch
from hmc_kernels._backends.triton.keys import unit_stride
from hmc_kernels._backends.triton.matrices import DTYPES
from hmc_kernels._backends.triton.rowwise import dense_rows, row_tiles
from hmc_kernels._core.strides import as_rows
from hmc_kernels._fallback import warn_once
from hmc_kernels._ops.head_loss import CrossEntropy, Scored
from hmc_kernels._ops.rms_norm import NormCall, Normed, NormGradients, RmsNorm, RmsNormBackward

NAME = "Liger-Kernel"
_signature = functools.cache(inspect.signature)


def _start(kernel: Any, programs: int, warps: int, /, **arguments: Any) -> None:
    """By name, so that a version with other arguments fails the self-check, and says which."""
    try:
        ordered = _signature(kernel.fn).bind(**arguments).args
    except TypeError as error:
        raise launch.LaunchError(f"{kernel.__name__} is not as in version 0.8.7: {error}") from error
    launch.launch(kernel, (programs,), *ordered, num_warps=warps)


def _start_norm(kernel: Any, programs: int, call: NormCall[Any], kept: Tensor, /, **arguments: Any) -> None:
    x = dense_rows(call.x)
    tiles = row_tiles(x, x.shape[1])
    _start(
        kernel,
        programs,
        tiles["num_warps"],
        **{"X_ptr": x, "X_row_stride": x.stride(0), "W_ptr": call.weight.contiguous(), "W_row_stride": 1},
        **{"RSTD_ptr": kept, "RSTD_row_stride": 1, "n_cols": x.shape[1], "BLOCK_SIZE": tiles["SIZE"]},
        **{"offset": float(call.norm.weight_offset), "elementwise_affine": True},
        casting_mode=0 if call.norm.round_before_weight else 1,  # it calls these Llama's and Gemma's
        **arguments,
    )


def _rms_norm(kernel: Any, call: RmsNorm, out: Normed) -> None:
    y = as_rows(out.y)
    kept = y.new_empty(len(y), dtype=torch.float32) if out.inverse_rms is None else out.inverse_rms
    _start_norm(kernel, len(y), call, kept, Y_ptr=y, Y_row_stride=y.stride(0), eps=float(call.norm.epsilon))


def _rms_norm_backward(kernel: Any, call: RmsNormBackward, out: NormGradients) -> None:
    assert call.inverse_rms is not None
    grad, grad_x = dense_rows(call.grad_y), as_rows(out.grad_x)
    each = max(1, triton.cdiv(len(grad), 4 * launch.properties(grad.device).processors))
    sums = grad.new_empty(triton.cdiv(len(grad), each), grad.shape[1], dtype=torch.float32)
    _start_norm(
        *(kernel, len(sums), call, call.inverse_rms.contiguous()),
        **{"dY_ptr": grad, "dY_row_stride": grad.stride(0), "X_dtype": DTYPES[call.x.dtype]},
        **{
            "dX_ptr": grad_x,
            "dX_row_stride": grad_x.stride(0),
            "dW_ptr": sums,
            "dW_row_stride": sums.stride(0),
        },
        **{"n_rows": len(grad), "rows_per_program": each},
    )
    out.grad_weight.copy_(sums.sum(0))


def _unsupported_norm(call: NormCall[Any], out: object) -> str | None:
    if isinstance(call, RmsNormBackward) and call.inverse_rms is None:
        return "forward kept no inverse RMS"
    return (
        None if 1024 <= call.x.shape[-1] <= 8192 else "a program for each row suits only 1024 to 8192 values"
    )


def _cross_entropy(kernel: Any, call: CrossEntropy, out: Scored) -> None:
    """It writes the gradient over the logits."""
    logits, scoring = unit_stride(call.logits), call.scoring
    if out.grad_logits is not None:
        logits = out.grad_logits if out.grad_logits is call.logits else out.grad_logits.copy_(logits)
    switches = "RETURN_Z_LOSS", "RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS", "HAS_WEIGHT"
    _start(
        *(kernel, len(logits), 16),
        **{"X_ptr": logits, "X_stride": logits.stride(0), "Y_ptr": call.labels.contiguous(), "Y_stride": 1},
        **{"loss_ptr": out.losses, "loss_stride": 1, "n_cols": logits.shape[1], "reduction": "sum"},
        **{"ignore_index": -100, "label_smoothing": float(scoring.label_smoothing), "lse_square_scale": 0.0},
        **{"softcap": scoring.cap and float(scoring.cap), "HAS_SOFTCAPPING": bool(scoring.cap)},
        **{"HAS_GRADIENTS": out.grad_logits is not None, "BLOCK_SIZE": 8192},
        **dict.fromkeys(("weight_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr")),
        **dict.fromkeys(("token_accuracy_stride", "predicted_tokens_stride"), 0),
        **dict.fromkeys(("n_non_ignore", "sum_non_ignore_weight", "weight_sum"), 1),
        **dict.fromkeys(switches, False),
    )


def _unsupported_loss(call: CrossEntropy, out: Scored) -> str | None:
    if call.scoring.scale != 1:
        return "it does not scale the logits"
    is_whole = call.log_sums is out.log_sums is call.weights is None
    return None if is_whole else "it has no part in a backward pass that computes the logits again"


#: By the name of our kernel: Liger's module and kernel, and how it is called.
_KERNELS: dict[str, tuple[str, str, Any, Any]] = {
    RmsNorm.name: ("rms_norm", "_rms_norm_forward_kernel", _rms_norm, _unsupported_norm),
    RmsNormBackward.name: ("rms_norm", "_rms_norm_backward_kernel", _rms_norm_backward, _unsupported_norm),
    CrossEntropy.name: ("cross_entropy", "liger_cross_entropy_kernel", _cross_entropy, _unsupported_loss),
}


def load() -> dict[str, DeviceKernel]:
    if importlib.util.find_spec("liger_kernel") is None:
        return {}
    found: dict[str, DeviceKernel] = {}
    for name, (module, function, run, reason) in _KERNELS.items():
        try:
            source = getattr(importlib.import_module(f"liger_kernel.ops.{module}"), function).fn
        except Exception as error:
            warn_once(f"{NAME} is not used for {name}, because {function} does not import: {error}")
            continue
        # Triton would compile anew for some counts of rows, so the self-check would check another binary.
        kernel = triton.jit(source, do_not_specialize=["n_rows", "rows_per_program"])
        found[name] = DeviceKernel(functools.partial(run, kernel), reason, NAME)
    return found
