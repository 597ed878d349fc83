"""Linear attention."""

from torch import Tensor

from hmc_kernels._backends.cpu.launch import Launch, describe, sizes
from hmc_kernels._core.kernel import Out
from hmc_kernels._ops.linear_attention import (
    LinearAttention,
    LinearAttentionBackward,
    ScanCall,
    ScanGradients,
    Scanned,
)


def _last_inputs(conv_state: Tensor | None, history: int) -> Tensor | None:
    """[B, history, C]"""
    return None if conv_state is None or not history else conv_state.mT[:, -history:]


def _launch(entry: str, call: ScanCall[Out], out: Out, **fields: object) -> Launch:
    (batch, tokens, heads), width, recurrence = call.beta.shape, call.conv_weight.shape[1], call.recurrence
    history = 0 if call.conv_state is None else min(call.conv_state.shape[2], width - 1)
    if isinstance(out, ScanGradients):
        fields["grad_conv_state"] = _last_inputs(out.grad_conv_state, history)
    return Launch(
        entry,
        call,
        recurrence,
        out,
        **sizes("batch tokens heads value_width", batch, tokens, heads, call.values_width // heads),
        **sizes("conv_width history norm_width", width, history, call.norm_width),
        weight_width=None if call.norm_weight is None else len(call.norm_weight),
        by_channel=call.log_decay.ndim == 4,
        sigmoid_gate=recurrence.gate_function == "sigmoid",
        gate_function=None,
        conv_weight=call.conv_weight.flatten(),
        conv_state=_last_inputs(call.conv_state, history),
        log_decay=call.log_decay.flatten(2),
        starts=None if call.starts is None else call.starts.contiguous(),
        mask=None if call.mask is None else call.mask.contiguous(),
        recurrence=None,
        returns_state=None,
        **fields,
    )


@describe.register
def _forward(call: LinearAttention, out: Scanned) -> Launch:
    return _launch("hmc_linear_attention_forward", call, out)


@describe.register
def _backward(call: LinearAttentionBackward, out: ScanGradients) -> Launch:
    if out.grad_conv_state is not None:
        out.grad_conv_state.zero_()  # the convolution may not reach all of it
    return _launch(
        "hmc_linear_attention_backward",
        call,
        out,
        y=call.grad_y,
        final_state=call.grad_final_state,
        grad_conv_weight=out.grad_conv_weight.flatten(),
        grad_log_decay=out.grad_log_decay.flatten(2),
        grad_y=None,
        grad_final_state=None,
    )
