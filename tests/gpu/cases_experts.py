"""Calls of the gate, the experts and MXFP8 at real sizes, for `compiling`."""

import os
from functools import partial
from unittest import mock

import torch

from hmc_kernels import Activation, Routing
from hmc_kernels._layout import empty_gradient
from hmc_kernels._low_rank import LowRank, empty_factor_gradient
from hmc_kernels._packed import COLUMNWISE, ROWWISE, Packed, empty_mxfp8, grouped_scale_rows, scales_shape
from tests.gpu.interpreter import EVERYTHING

TOKENS = 8192
V4 = {"hidden": 4096, "width": 2048, "experts": 256, "top_k": 6, "activation": Activation(limit=10.0)}
QWEN3 = {"hidden": 2048, "width": 768, "experts": 128, "top_k": 8, "activation": Activation()}
empty = partial(torch.empty, dtype=torch.bfloat16)


def gate(kernels, experts, routing, biased=False, hashed=False, backward=True):
    logits, bias = empty(TOKENS, experts), torch.empty(experts) if biased else None
    shapes = (129280, routing.top_k), (TOKENS,)
    hashing = [torch.empty(shape, dtype=torch.int64) if hashed else None for shape in shapes]
    weights, indices = kernels.route(logits, bias, None, None, *hashing, logits.dtype, routing)
    if backward:
        kernels.route_backward(weights, logits, indices, routing)


def stored(form, *shape):
    if form == "fp4":
        codes = torch.empty(*shape[:-1], shape[-1] // 2, dtype=torch.uint8)
        return Packed(codes, torch.empty(scales_shape(shape, ROWWISE), dtype=torch.uint8), ROWWISE)
    if form == "fp8":
        codes = torch.empty(shape, dtype=torch.float8_e4m3fn)
        return Packed(codes, torch.empty(scales_shape(shape, (128, 128))), (128, 128))
    if form == "mxfp8":
        return Packed(*empty_mxfp8(empty(0), shape, ROWWISE), ROWWISE)
    return torch.empty(shape, dtype=form)


def block(
    kernels, hidden, width, experts, top_k, activation,
    tokens=TOKENS, form=torch.bfloat16, dtype=torch.bfloat16, rank=0, mxfp8=False,
    frozen=False, turned=False, biased=False, backward=True,
):  # fmt: skip
    """LoRA's factors lie as PEFT's do."""
    x, weights, rows = empty(tokens, hidden, dtype=dtype), empty(tokens, top_k, dtype=dtype), tokens * top_k
    stacks = stored(form, experts, 2 * width, hidden), stored(form, experts, hidden, width)
    stacks = [stack.mT.contiguous().mT if turned else stack for stack in stacks]
    biases, updates = [empty(stack.shape[:2]) if biased else None for stack in stacks], [None, None]
    for place, (_, outputs, inputs) in enumerate(stack.shape for stack in stacks if rank):
        factors = torch.empty(experts, rank, inputs), torch.empty(outputs, rank, experts).permute(2, 1, 0)
        updates[place] = LowRank(*factors, 2.0, torch.empty(rows, rank))
    kept = stored("mxfp8" if mxfp8 else dtype, rows, 2 * width) if backward else None
    operands = (x, torch.empty(tokens, top_k, dtype=torch.int64), weights, *stacks, *biases, updates, mxfp8)
    kernels.moe_ffn(*operands, kept, activation)
    if backward:
        grads = [None if frozen else empty_gradient(stack, torch.Tensor.new_empty) for stack in stacks]
        factors = [u and empty_factor_gradient(getattr(u, n)) for u in updates for n in ("inward", "outward")]
        kernels.moe_ffn_backward(
            x, kept, *operands, activation, [x, None, weights, *grads, *biases, *factors]
        )


def quantizing(kernels, width):
    from hmc_kernels._triton.block_scaled import swizzled

    x = empty(TOKENS, width)
    swizzled(stored("mxfp8", *x.shape).scales)
    kernels.quantize(x, None, True, *(Packed(*empty_mxfp8(x, x.shape, b), b) for b in (ROWWISE, COLUMNWISE)))


def scaled_mm(*args, out, **options):
    """torch's checks of the operands, which it has on the meta device only without `out`."""
    out.copy_(torch.ops.aten._scaled_mm.default(*args, **options))


def dense_training(kernels, inputs, outputs):
    x, weight, y = empty(TOKENS, inputs), empty(outputs, inputs), empty(TOKENS, outputs)
    kept = Packed(*empty_mxfp8(x, x.shape, COLUMNWISE), COLUMNWISE)
    with mock.patch("torch._scaled_mm", side_effect=scaled_mm) as calls:
        kernels.mxfp8_linear(x, weight, None, kept, y)
        kernels.mxfp8_linear_backward(y, kept, weight, x, weight)
    assert calls.call_count == (6 if kernels.properties.capability == 100 else 0)  # with the self-check's


def frozen_linear(kernels, form, inputs, outputs):
    for rows in (1, TOKENS):
        kernels.packed_linear(empty(rows, inputs), stored(form, outputs, inputs), None)


def grouped_products(kernels, inputs, outputs, groups):
    x, ends = empty(TOKENS, inputs), torch.empty(groups, dtype=torch.int64)
    scales = torch.empty(grouped_scale_rows(TOKENS, groups), inputs, dtype=torch.uint8)
    by_column = Packed(torch.empty_like(x, dtype=torch.float8_e4m3fn), scales, COLUMNWISE)
    kernels.quantize(x, ends, False, by_row := stored("mxfp8", *x.shape), by_column)
    stack = stored("mxfp8", groups, outputs, inputs).mT
    kernels.mxfp8_matmul(by_row, stack, ends, empty(groups, outputs), empty(TOKENS, outputs))
    kernels.mxfp8_outer(by_column, by_column, ends, torch.empty(groups, inputs, inputs))


def only_on(capability, case):
    """For a form of kernels that other cases compile for every target."""
    return lambda kernels: (kernels.properties.capability == capability or everything) and case(kernels)


everything = bool(os.environ.get(EVERYTHING))
V4_GATE = Routing(top_k=6, score="sqrtsoftplus", scale=1.5, round_scores=True)
CASES = {
    "V4's gate": partial(gate, experts=256, routing=V4_GATE, biased=True),
    "V4's hashed gate": partial(gate, experts=256, routing=V4_GATE, hashed=True),
    "Qwen3's gate": partial(gate, experts=128, routing=Routing(top_k=8)),
    "Qwen3's experts": partial(block, **QWEN3),
    "V4's experts in FP4": partial(block, **V4, form="fp4", frozen=True),
    "a linear layer of V4 in FP8": partial(frozen_linear, form="fp8", inputs=4096, outputs=2048),
    "Qwen3's activations to MXFP8": partial(quantizing, width=2048),
    "Qwen3 decoding with LoRA": only_on(90, partial(block, **QWEN3, tokens=1, rank=16, backward=False)),
    "Qwen3's linear layer, training in MXFP8": only_on(
        100, partial(dense_training, inputs=2048, outputs=4096)
    ),
    "Qwen3's grouped products": only_on(
        100, partial(grouped_products, inputs=2048, outputs=1536, groups=128)
    ),
}
if everything:
    GPT_OSS = Activation(limit=7.0, alpha=1.702, up_offset=1.0, interleaved=True)
    FORMS = {
        "V4's experts": V4,
        "Qwen3's experts with LoRA": QWEN3 | {"rank": 16, "frozen": True},
        "V4's experts in FP4 with LoRA": V4 | {"form": "fp4", "rank": 16, "frozen": True},
        "V4's experts in FP8, for 1,024 tokens": V4 | {"form": "fp8", "frozen": True, "tokens": 1024},
        "Qwen3's experts, training in MXFP8": QWEN3 | {"mxfp8": True},
        "Qwen3's experts in float32": QWEN3 | {"form": torch.float32, "dtype": torch.float32},
        "Qwen3's experts under autocast": QWEN3 | {"form": torch.float32, "dtype": torch.float16},
        "GPT-OSS's experts": {"hidden": 2880, "width": 2880, "experts": 32, "top_k": 4}
        | {"activation": GPT_OSS, "turned": True, "biased": True},
    }
    CASES |= {name: partial(block, **form) for name, form in FORMS.items()}
    V3_GATE = Routing(top_k=8, score="sigmoid", groups=8, top_groups=4)
    CASES["V3's gate"] = partial(gate, experts=256, routing=V3_GATE, biased=True)
