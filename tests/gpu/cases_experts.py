"""Calls of the gate, the experts and MXFP8 at real sizes, for `compiling`."""

import os
from functools import partial
from unittest import mock

import torch

from hmc_kernels import Activation, Routing
from hmc_kernels._core.lora import LoRAWeights
from hmc_kernels._core.quantized import MXFP4, MXFP8, NVFP4, ROWWISE, zero_points_shape
from hmc_kernels._core.records import by_name
from hmc_kernels._core.strides import EMPTY
from hmc_kernels._ops.linear import BatchedLinear, QuantizedLinear
from hmc_kernels._ops.moe_ffn import MoeFfn, MoeFfnBackward
from hmc_kernels._ops.mxfp8_linear import Mxfp8Linear, Mxfp8LinearBackward
from hmc_kernels._ops.mxfp8_matmul import Mxfp8Matmul, Mxfp8Outer, Product, Sums
from hmc_kernels._ops.quantize import Quantize
from hmc_kernels._ops.route import Route, RouteBackward
from tests.gpu.interpreter import EVERYTHING

TOKENS = 8192
V4 = {"hidden": 4096, "width": 2048, "experts": 256, "top_k": 6, "activation": Activation(limit=10.0)}
QWEN3 = {"hidden": 2048, "width": 768, "experts": 128, "top_k": 8, "activation": Activation()}
empty = partial(torch.empty, dtype=torch.bfloat16)
ids = partial(torch.empty, dtype=torch.int64)
QUANTIZED = {"fp4": (ROWWISE, MXFP4), "fp8": ((128, 128), "e4m3_float32"), "mxfp8": (ROWWISE, MXFP8)}
QUANTIZED |= {
    "int4": (ROWWISE, "uint4_bfloat16"),
    "int8": (ROWWISE, "uint8_bfloat16"),
    "nvfp4": ((1, 16), NVFP4),
}


def gate(gpu, experts, routing, biased=False, hashed=False):
    logits, bias = empty(TOKENS, experts), torch.empty(experts) if biased else None
    call = Route(logits=logits, bias=bias, dtype=logits.dtype, routing=routing)
    if hashed:
        call.hash_table, call.token_ids = ids(129280, routing.top_k), ids(TOKENS)
    out = gpu.run(call)
    gpu.run(RouteBackward(logits=logits, indices=out.indices, grad_weights=out.weights, routing=routing))


def stored(form, *shape):
    if isinstance(form, torch.dtype):
        return torch.empty(shape, dtype=form)
    weight = EMPTY.quantized(empty(0), shape, *QUANTIZED[form])
    if form == "int4":
        weight.zero_point = torch.empty(zero_points_shape(weight.scale.shape, weight.spec), dtype=torch.uint8)
    if form == "nvfp4":
        weight.global_scale = torch.empty(*shape[:-1], 1)
    return weight


def adapter(experts, outputs, inputs, rank):
    """Its factors lie as PEFT's do."""
    return LoRAWeights(
        torch.empty(experts, rank, inputs), torch.empty(outputs, rank, experts).permute(2, 1, 0), 2.0
    )


def block(
    gpu, hidden, width, experts, top_k, activation,
    tokens=TOKENS, form=torch.bfloat16, dtype=torch.bfloat16, rank=0, mxfp8=False,
    frozen=False, transposed=False, biased=False, backward=True,
):  # fmt: skip
    x, weights, parameters = empty(tokens, hidden, dtype=dtype), empty(tokens, top_k, dtype=dtype), {}
    for name, shape in (("gate_up", (2 * width, hidden)), ("down", (hidden, width))):
        stack = stored(form, experts, *shape)
        parameters[name] = stack.mT.contiguous().mT if transposed else stack
        parameters[f"{name}_bias"] = empty(experts, shape[0]) if biased else None
        parameters[f"{name}_adapter"] = adapter(experts, *shape, rank) if rank else None
    call = MoeFfn(
        x=x, indices=ids(tokens, top_k), weights=weights, activation=activation, mxfp8=mxfp8, **parameters
    )
    needs = {name for name, value in by_name(call).items() if torch.is_tensor(value)} - {"indices"}
    needs -= {"gate_up", "down"} if frozen else set()
    out = gpu.run(call, needs=needs if backward else ())
    if backward:
        gpu.run(MoeFfnBackward(**vars(call), saved=out.saved, grad_y=out.y), needs=needs)


def quantizing(gpu, width):
    from hmc_kernels._backends.triton.block_scaled import swizzled

    swizzled(gpu.run(Quantize(x=empty(TOKENS, width), columnwise=True)).by_row.scale)


def scaled_mm(*args, out, **options):
    """torch's checks of the operands, which it has on the meta device only without `out`."""
    out.copy_(torch.ops.aten._scaled_mm.default(*args, **options))


def dense_training(gpu, inputs, outputs):
    weight, needs = empty(outputs, inputs), ("x", "weight")
    with mock.patch("torch._scaled_mm", side_effect=scaled_mm) as calls:
        out = gpu.run(Mxfp8Linear(x=empty(TOKENS, inputs), weight=weight), needs=needs)
        gpu.run(Mxfp8LinearBackward(grad_y=out.y, x_by_column=out.x_by_column, weight=weight), needs=needs)
    assert calls.call_count == (6 if gpu.properties.capability == 100 else 0)  # with the self-check's


def frozen_linear(gpu, form, inputs, outputs, int8=False):
    for rows in (1, TOKENS):
        gpu.run(
            QuantizedLinear(
                x=empty(rows, inputs), weight=stored(form, outputs, inputs), int8_activations=int8
            )
        )


def output_groups(gpu, form):
    gpu.run(BatchedLinear(x=empty(1, 8, 4096).transpose(0, 1), weight=stored(form, 8, 1024, 4096)))


def grouped_products(gpu, inputs, outputs, groups):
    ends, stack = ids(groups), stored("mxfp8", groups, outputs, inputs).mT
    x = gpu.run(Quantize(x=empty(TOKENS, inputs), ends=ends, ceil=False, columnwise=True))
    call = Mxfp8Matmul(left=x.by_row, right=stack, ends=ends, bias=empty(groups, outputs))
    gpu.run(call, Product(out=empty(TOKENS, outputs)))
    gpu.run(
        Mxfp8Outer(left=x.by_column, right=x.by_column, ends=ends),
        Sums(out=torch.empty(groups, inputs, inputs)),
    )


def only_on(capability, case):
    """For a form of kernels that other cases compile for every target."""
    return lambda gpu: (gpu.properties.capability == capability or everything) and case(gpu)


everything = bool(os.environ.get(EVERYTHING))
V4_GATE = Routing(top_k=6, score="sqrtsoftplus", scale=1.5, round_scores=True)
CASES = {
    "V4's gate": partial(gate, experts=256, routing=V4_GATE, biased=True),
    "V4's hashed gate": partial(gate, experts=256, routing=V4_GATE, hashed=True),
    "Qwen3's gate": partial(gate, experts=128, routing=Routing(top_k=8)),
    "Qwen3's experts": partial(block, **QWEN3),
    "V4's experts in FP4": partial(block, **V4, form="fp4", frozen=True),
    "a linear layer of V4 in FP8": partial(frozen_linear, form="fp8", inputs=4096, outputs=2048),
    "a linear layer of Qwen3 in INT4": partial(
        frozen_linear, form="int4", inputs=4096, outputs=2048, int8=True
    ),
    "Qwen3's activations to MXFP8": partial(quantizing, width=2048),
    "Qwen3's experts in INT4, for one token": partial(block, **QWEN3, form="int4", tokens=1, backward=False),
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
        **{
            f"Qwen3's experts in {form} with LoRA": QWEN3 | {"form": form, "rank": 4, "frozen": True}
            for form in ("int4", "int8", "nvfp4")
        },
        "V4's experts in FP4 with LoRA": V4 | {"form": "fp4", "rank": 16, "frozen": True},
        "V4's experts in FP8, for 1,024 tokens": V4 | {"form": "fp8", "frozen": True, "tokens": 1024},
        "Qwen3's experts, training in MXFP8": QWEN3 | {"mxfp8": True},
        "Qwen3's experts in float32": QWEN3 | {"form": torch.float32, "dtype": torch.float32},
        "Qwen3's experts under autocast": QWEN3 | {"form": torch.float32, "dtype": torch.float16},
        "GPT-OSS's experts": {"hidden": 2880, "width": 2880, "experts": 32, "top_k": 4}
        | {"activation": GPT_OSS, "transposed": True, "biased": True},
    }
    CASES |= {name: partial(block, **form) for name, form in FORMS.items()}
    CASES["V4's output groups, decoding"] = partial(output_groups, form="fp8")
    V3_GATE = Routing(top_k=8, score="sigmoid", groups=8, top_groups=4)
    CASES["V3's gate"] = partial(gate, experts=256, routing=V3_GATE, biased=True)
