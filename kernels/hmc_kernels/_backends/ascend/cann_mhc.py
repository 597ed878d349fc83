"""Hyper-connections on A2 and A3, where CANN's own bindings are installed."""

import torch
from torch import Tensor

from hmc_kernels._backends.ascend import mhc
from hmc_kernels._backends.ascend.common import NpuKernel, is_half, not_empty, unless
from hmc_kernels._backends.ascend.runtime import CANN, Npu
from hmc_kernels._core.kernel import Out
from hmc_kernels._ops.mhc import Mhc, MhcBackward, MhcCall, MhcGradients, MhcOutputs

_FORWARD = ("mhc_post", "mhc_pre_sinkhorn")


def _pre(npu: Npu, call: MhcCall[Out], x: Tensor) -> tuple[Tensor, ...]:
    """h, post, comb, pre, the projection, the inverse RMS and Sinkhorn's two buffers, for a batch of one."""
    mixing = call.mixing
    options = x.shape[1], mixing.iterations, mixing.epsilon, mixing.norm_epsilon, True
    return npu.mhc_pre_sinkhorn(x.contiguous()[None], *mhc.parameters(call), *options)


def _mhc(npu: Npu, call: Mhc, out: MhcOutputs) -> None:
    x = call.x if out.x_out is None else out.x_out.copy_(npu.mhc_post(*mhc.post_operands(call)))
    if call.phi is None:
        return
    h, post, comb, pre, projected, inverse_rms = (result[0] for result in _pre(npu, call, x)[:6])
    if out.comb is not None:
        out.comb.copy_(comb.view(out.comb.shape))
    mhc.fill(call, x, mhc.Pre(h, post, comb, inverse_rms[:, 0], projected, pre), out)


def _pre_backward(npu: Npu, call: MhcBackward, out: MhcGradients) -> Tensor:
    """Forward runs again, since Sinkhorn's buffers are far larger than all that it keeps."""
    x, operator = call.mixed.contiguous(), npu.mhc_pre_sinkhorn_backward
    h, post, comb, pre, *kept = _pre(npu, call, x)
    grad_h = torch.zeros_like(h[0]) if call.grad_out is None else call.grad_out
    if call.gain is not None:
        grad_h = call.normalise_backward(grad_h.float(), h[0].float(), out)
    grads = (
        grad_h.to(x.dtype)[None],
        torch.zeros_like(post)
        if call.grad_post is None
        else call.grad_post[None] * (call.mixing.post_scale / 2),
        torch.zeros_like(comb) if call.grad_comb is None else call.grad_comb.reshape(comb.shape),
    )
    mixes = (pre, post) if len(operator.default._schema.arguments) == 14 else (pre,)  # by its revision
    operands = *(grad.contiguous() for grad in grads), x[None], *mhc.parameters(call), *mixes, *kept
    grad, *of_parameters = operator(*operands, call.mixing.epsilon)
    return mhc.add_up(call, grad[0], of_parameters, out)


def _backward(npu: Npu, call: MhcBackward, out: MhcGradients) -> None:
    mhc.backward(
        call, None if call.cache is None else _pre_backward(npu, call, out), npu.mhc_post_backward, out
    )


def _unsupported_reason(npu: Npu, call: MhcCall[Out], out: Out) -> str | None:
    (_, n, hidden), mixing = call.x.shape, call.mixing
    return unless(
        is_half(call.x),
        not_empty(call.x),
        (n == 4, f"CANN's hyper-connections take 4 streams, not {n}"),
        (hidden % 128 == 0 and hidden <= 100000, "CANN's streams are a multiple of 128 wide, up to 100000"),
        (mixing.iterations == 20, "CANN's Sinkhorn runs 20 iterations"),
        (mixing.clamp_min is mixing.clamp_max is None, "CANN's Sinkhorn does not clamp its logits"),
        mhc.is_unshifted(call),
    )


KERNELS = (
    NpuKernel(Mhc, _FORWARD, _mhc, _unsupported_reason, {"library": CANN}),
    NpuKernel(
        MhcBackward,
        (*_FORWARD, *(f"{name}_backward" for name in _FORWARD)),
        _backward,
        _unsupported_reason,
        {"library": CANN},
    ),
)
