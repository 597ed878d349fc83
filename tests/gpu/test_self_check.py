"""The self-check of the backends for accelerators, on kernels that are the reference but for one fault."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import hmc_kernels as hk
from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._backends.device.toolkit import DeviceKernel, Toolkit
from hmc_kernels._core.dispatch import BACKENDS
from hmc_kernels._core.kernel import KERNELS
from hmc_kernels._ops.linear import QuantizedLinear
from tests.kernels import test_indexer, test_mhc, test_mla, test_moe_ffn
from tests.parity import with_gradients
from tests.quantized_oracle import draw_quantized

ON = {"backend": "triton"}


@pytest.fixture
def backend_under_test(monkeypatch):
    kernels = dict.fromkeys(KERNELS, DeviceKernel(BACKENDS["reference"].run))
    monkeypatch.setitem(BACKENDS, "triton", DeviceBackend("triton", lambda: Toolkit(kernels, ("cpu",), ())))
    return BACKENDS["triton"]


def gate(tokens, **steering):
    def weights(logits):
        return hk.route(logits, hk.Routing(top_k=8, score="sigmoid"), **steering, **ON)[0]

    with_gradients(weights, {"logits": torch.randn(tokens, 128).bfloat16()})


def experts(tokens):
    with_gradients(partial(hk.moe_ffn, **ON), test_moe_ffn.draw(tokens))


def indexer(tokens):
    hk.lightning_indexer(**test_indexer.draw(tokens, tokens, tokens), top_k=4, **ON)


def mxfp8_linear(tokens):
    with_gradients(
        partial(hk.mxfp8_linear, **ON), {"x": torch.randn(tokens, 32), "weight": torch.randn(8, 32)}
    )


def mxfp8_products(tokens):
    groups = {"group_list": torch.tensor([1, tokens]), **ON}
    x = hk.mxfp8_quantize(torch.randn(tokens, 32), columnwise=True, **groups)
    x.dequantize(**ON)
    hk.mxfp8_grouped_matmul(x, x, "TN", group_type=2, **groups)
    hk.mxfp8_grouped_matmul(x, hk.mxfp8_quantize(torch.randn(2, 8, 32), **ON), "NT", **groups)


CALLS = {
    "vision gate": lambda n: gate(n, vision_bias=torch.randn(128), vision_mask=torch.ones(n).bool()),
    "hashed gate": lambda n: gate(n, hash_table=torch.arange(8)[None], token_ids=torch.zeros(n).long()),
    "experts": experts,
    "boundary": lambda n: with_gradients(partial(hk.mhc_boundary, **ON), test_mhc.draw((n,))),
    "indexer": indexer,
    "attention": lambda n: with_gradients(partial(test_mla.fused, "triton"), test_mla.draw(n, 4 * n, 4 * n)),
    "quantized linear": lambda n: QuantizedLinear(
        x=torch.randn(n, 32), weight=draw_quantized("fp8", 8, 32)
    ).apply(**ON),
    "mxfp8 linear": mxfp8_linear,
    "mxfp8 products": mxfp8_products,
}


@pytest.mark.parametrize("name", CALLS)
def test_other_counts_of_tokens_and_sequences_are_not_checked_again(backend_under_test, name):
    CALLS[name](3)
    first = dict(backend_under_test.verdicts)
    CALLS[name](5)
    assert first and backend_under_test.verdicts == first and not backend_under_test.fallbacks


def changes_an_input(call, out):
    call.reference(out)
    call.x[0, 0] = 0


def leaves_the_unused_rows(call, out):
    call.reference(out)
    out.saved.projected[-1] = torch.nan


def rounds_the_scores(call, out):
    replace(call, routing=replace(call.routing, round_scores=True)).reference(out)


def puts_the_best_last(call, out):
    call.reference(out)
    out.picks.copy_(out.picks.flip(1))


def is_off_by_one_code(call, out):
    call.reference(out)
    out.x_by_column.qdata.view(torch.uint8)[call.x[:, 0].abs().argmin(), 0] ^= 1


def writes_between_the_groups_scales(call, out):
    call.reference(out)
    if out.by_column is not None:
        out.by_column.scale.clamp_(min=1)


@pytest.mark.parametrize(
    ("kernel", "fault", "call"),
    [
        ("moe_ffn", changes_an_input, experts),
        ("moe_ffn", leaves_the_unused_rows, experts),
        ("route", rounds_the_scores, gate),
        ("indexer", puts_the_best_last, indexer),
        ("mxfp8_linear", is_off_by_one_code, mxfp8_linear),
        ("quantize", writes_between_the_groups_scales, mxfp8_products),
    ],
)
def test_it_finds_what_the_values_of_the_results_do_not_show(backend_under_test, kernel, fault, call):
    backend_under_test.toolkit.kernels[kernel] = DeviceKernel(fault)
    with pytest.warns(hk.FallbackWarning, match=f"{kernel} is running .* failed the self-check"):
        call(5)
