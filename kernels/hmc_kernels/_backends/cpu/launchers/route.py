"""The gate."""

from hmc_kernels._backends.cpu.launch import Launch, describe, sizes
from hmc_kernels._ops.route import Route, RouteBackward, RouteGradients, Routes


def _launch(
    entry: str, call: Route | RouteBackward, out: Routes | RouteGradients, **fields: object
) -> Launch:
    shape = sizes("tokens experts top_groups", *call.logits.shape, call.routing._kept_groups)
    return Launch(entry, call, call.routing, out, routing=None, round_scores=None, **shape, **fields)


@describe.register
def _forward(call: Route, out: Routes) -> Launch:
    precision = call.logits.dtype if call.routing.round_scores else None
    vision_bias = None if call.vision_mask is None else call.vision_bias
    same = all(bias is None or bias.dtype == precision for bias in (call.bias, vision_bias))
    return _launch(
        "hmc_route_forward",
        call,
        out,
        dtype=None,
        score_precision=precision,
        choice_precision=precision if same else None,
        vision_bias=vision_bias,
        vision_mask=None if call.vision_mask is None else call.vision_mask.contiguous(),
        vocabulary=None if call.hash_table is None else len(call.hash_table),
    )


@describe.register
def _backward(call: RouteBackward, out: RouteGradients) -> Launch:
    return _launch("hmc_route_backward", call, out, weights=call.grad_weights, grad_weights=None)
