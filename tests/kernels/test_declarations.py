"""What is derived from each declaration agrees with what the operator does."""

import pytest
import torch

import hmc_kernels
from hmc_kernels import (
    Layout,
    Routing,
    moe_ffn,
    mxfp8_grouped_matmul,
    mxfp8_linear,
    mxfp8_matmul,
    mxfp8_quantize,
)
from hmc_kernels._core.compare import SAMPLE_FLOOR, errors, tolerance_of
from hmc_kernels._core.dispatch import BACKENDS
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.kernel import KERNELS, operands
from hmc_kernels._core.lora import LoRAWeights
from hmc_kernels._core.observers import observers
from hmc_kernels._core.operator import Operator
from hmc_kernels._core.records import flatten, map_tensors, tensors_in
from hmc_kernels._diagnostics.calls import operand_fields, option_fields
from hmc_kernels._ops.attention import Attention
from hmc_kernels._ops.head_loss import head_loss
from hmc_kernels._ops.linear import Linear, QuantizedLinear
from hmc_kernels._ops.linear_attention import LinearAttention
from hmc_kernels._ops.moe_ffn import MoeFfn
from hmc_kernels._ops.rms_norm import RmsNorm
from hmc_kernels._ops.rotary import PairRotary, Rotary
from hmc_kernels._ops.scale_search import quantize_with_search
from hmc_kernels._ops.sigmoid_gate import SigmoidGate
from hmc_kernels._options import Norm, Scoring
from tests.diagnostics.kernel_calls import step_kernels
from tests.kernels.test_linear_attention import draw as draw_scan
from tests.kernels.test_moe_ffn import draw
from tests.parity import with_gradients
from tests.quantized_oracle import draw_quantized


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def experts():
    adapter = LoRAWeights(leaf(3, 2, 8), leaf(12, 2, 3).detach().permute(2, 1, 0).requires_grad_(), 0.5)
    # Every slot is used, since the saved rows of the others may hold anything.
    routes = {"indices": torch.randint(3, (5, 2)), "weights": leaf(5, 2)}
    stacks = {"gate_up": leaf(3, 8, 12).detach().mT.requires_grad_(), "down": leaf(3, 8, 6)}
    return MoeFfn(x=leaf(5, 8), **routes, **stacks, gate_up_bias=leaf(3, 12), gate_up_adapter=adapter).apply()


def mxfp8_products():
    both = mxfp8_quantize(torch.randn(40, 64), columnwise=True)
    return both.dequantize(), mxfp8_matmul(both, both, "NT"), mxfp8_matmul(both, both, "TN")


def indexer():
    return leaf(2, 6, 3, 8), leaf(2, 3, 8), leaf(2, 6, 3)


def scan():
    inputs = draw_scan("by_head", 131, batch=1, heads=2, keys=4, values=3)
    inputs["x"].requires_grad_()
    return LinearAttention(**inputs, returns_state=True).apply()


def tables(rotated):
    return {"cos": torch.randn(1, 3, rotated), "sin": torch.randn(1, 3, rotated)}


HALVED = Layout(ratio=2, first=torch.zeros(2, 6, dtype=torch.int64))
#: Between them and their backward passes, these reach every kernel.
EXAMPLES = {
    "route": lambda: hmc_kernels.route(leaf(5, 8), Routing(top_k=2), bias=torch.randn(8)),
    "moe_ffn": experts,
    "linear": lambda: Linear(x=leaf(2, 3, 8), weight=leaf(5, 8), bias=leaf(5)).apply(),
    "quantized_linear": lambda: QuantizedLinear(
        x=leaf(2, 3, 64), weight=draw_quantized("fp4", 32, 64), bias=leaf(32)
    ).apply(),
    "scale_search": lambda: quantize_with_search(torch.randn(3, 64), "uint4_float32", zero_points=True),
    "head_loss": lambda: head_loss(leaf(3, 8), leaf(5, 8), leaf(5), torch.tensor([4, -100, 0]), Scoring()),
    "rms_norm": lambda: RmsNorm(x=leaf(2, 3, 8), weight=leaf(8), norm=Norm(epsilon=1e-6)).apply(),
    "rotary": lambda: Rotary(q=leaf(2, 4, 3, 8), k=leaf(2, 2, 3, 8), **tables(8)).apply(),
    "pair_rotary": lambda: PairRotary(x=leaf(2, 3, 4, 8), **tables(4), epsilon=1e-6).apply(),
    "attention": lambda: Attention(
        q=leaf(2, 4, 6, 8), k=leaf(2, 2, 6, 8), v=leaf(2, 2, 6, 4), causal=True, scale=0.3
    ).apply(),
    "linear_attention": scan,
    "sigmoid_gate": lambda: SigmoidGate(x=leaf(2, 3, 8), gate=leaf(2, 3, 8)).apply(),
    "mhc": lambda: hmc_kernels.mhc_boundary(
        leaf(5, 2, 8),
        leaf(5, 2, 2),
        leaf(5, 8),
        leaf(5, 2),
        leaf(8, 16),
        leaf(3),
        leaf(8),
        leaf(8),
        pre=leaf(5, 2),
    ),
    "mla": lambda: hmc_kernels.sparse_flash_mla(
        leaf(2, 6, 3, 8), leaf(2, 6, 8), leaf(2, 3, 8), sinks=leaf(3), window=(2, 0), layout=HALVED
    ),
    "indexer": lambda: hmc_kernels.lightning_indexer(
        *(x.detach() for x in indexer()), 2, return_scores=True, layout=HALVED
    ),
    "indexer_kl": lambda: hmc_kernels.indexer_kl_loss(
        torch.randn(2, 6, 2, 4),
        torch.randn(2, 3, 4),
        *indexer(),
        torch.zeros(2, 6, 2),
        scale=0.5,
        layout=HALVED,
    ),
    "mxfp8_linear": lambda: mxfp8_linear(leaf(40, 64), leaf(32, 64), leaf(32)),
    "mxfp8_products": mxfp8_products,
    "step": step_kernels,
}


class Collector:
    sees_all = True

    def __init__(self):
        self.calls = []

    def observe(self, backend, call, out, run):
        self.calls.append((call, out))
        return run()


def kernel_calls(example):
    observers.append(collector := Collector())
    try:
        if outputs := [tensor.sum() for tensor in tensors_in(example()) if tensor.requires_grad]:
            sum(outputs).backward()
    finally:
        observers.remove(collector)
    return collector.calls


def test_no_option_has_the_stored_name_of_an_operand():
    for kernel in KERNELS.values():
        assert not option_fields(kernel).keys() & operand_fields(kernel, kernel.Outputs).keys(), kernel.name


def test_the_examples_reach_every_kernel():
    assert {call.name for example in EXAMPLES.values() for call, _ in kernel_calls(example)} == set(KERNELS)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_sample_is_a_valid_call_that_tells_a_kernel_from_one_that_does_nothing(cpu_build, name):
    for call, out in kernel_calls(EXAMPLES[name]):
        with torch.no_grad():
            sample, want = call.sample(out, Draw())
            sample.check()
            got, untouched = map_tensors(torch.clone, want), map_tensors(torch.clone, want)
            sample.reference(want)
            BACKENDS["cpu"].run(sample, got)
        allowed = tolerance_of(sample, want)
        assert [field.name for field, _ in operands(sample)] == [field.name for field, _ in operands(call)]
        assert not {
            key: error.text
            for key, error in errors(sample, got, want, allowed, SAMPLE_FLOOR).items()
            if error.wrong
        }
        assert all(error.wrong for error in errors(sample, untouched, want, allowed, SAMPLE_FLOOR).values())


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", [name for name in EXAMPLES if "mxfp8" not in name and name != "step"])
def test_opcheck(name, backend, monkeypatch):
    calls, apply = [], Operator.apply
    with monkeypatch.context() as patch:
        patch.setattr(Operator, "apply", lambda call, *rest: (calls.append(call), apply(call, *rest))[1])
        EXAMPLES[name]()
    (call,) = calls
    flat = [
        x.view(torch.uint8) if getattr(x, "dtype", None) == torch.float8_e8m0fnu else x
        for x in flatten(call, call.outline)
    ]
    needs = [
        leaf for leaf, x in zip(call._trainable, flat, strict=True) if getattr(x, "requires_grad", False)
    ]
    results = torch.library.opcheck(call.op, (*flat, backend, " ".join(needs)))
    assert set(results.values()) == {"SUCCESS"}


def test_mxfp8_operators_compile():
    """`opcheck` cannot compare 8-bit floats, so the fake kernels are tried by tracing."""

    def run(x, indices, weights, gate_up, down):
        y = moe_ffn(mxfp8_linear(x, gate_up[0, :72]), indices, weights, gate_up, down, mxfp8=True)
        ends = torch.tensor([5, 37])
        grouped = mxfp8_quantize(y, columnwise=True, group_list=ends)
        outer = mxfp8_grouped_matmul(grouped, grouped, "TN", group_list=ends, group_type=2)
        return y + outer.mean() + grouped.dequantize()

    inputs, compiled = draw(), torch.compile(run, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(run, inputs))


def test_the_profiler_sees_an_inference_call():
    with torch.profiler.profile() as profile:
        moe_ffn(**draw())
    assert "hmc::moe_ffn" in {event.name for event in profile.events()}


def test_meta_tensors_give_shapes():
    y = moe_ffn(**{name: t.to("meta") for name, t in draw().items()})
    assert y.is_meta and y.shape == (37, 72)


def test_a_second_derivative_is_an_error_and_not_zero():
    inputs = draw()
    x = inputs["x"].requires_grad_()
    (grad,) = torch.autograd.grad(moe_ffn(**inputs).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="moe_ffn_backward"):
        grad.sum().backward()
