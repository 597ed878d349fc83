"""Tiny models through the emulations, with the self-check on."""

import copy
import warnings
from itertools import product

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import hmc_hf
from hmc_kernels._backends.ascend import runs
from tests import ranks
from tests.ascend.backend import ascend_backend
from tests.ascend.contract import CHIPS, calls, wheel
from tests.ascend.training import MODEL_TYPES, assert_close, build, choosing_alike, train_beside
from tests.model_parity import patch, rows, tokens, train_step
from tests.parity import relative_error
from tests.patches.test_sharded import adapt, whole

pytestmark = pytest.mark.filterwarnings("ignore::hmc_hf.FallbackWarning")
on_a5 = pytest.mark.parametrize("chip", ["A5"])
on_a2 = pytest.mark.parametrize("chip", ["A2"])
EXPERTS, ATTENTION = {"moe_ffn", "moe_ffn_backward"}, {"indexer", "mla", "mla_backward"}
NORMS = {"rms_norm", "rms_norm_backward"}
#: What runs on torch_npu, on every chip.
NATIVE = {
    "deepseek_v4": EXPERTS | NORMS | ATTENTION | {"pair_rotary"},
    "deepseek_v32": EXPERTS | NORMS | ATTENTION | {"route", "route_backward"},
    "qwen3_moe": EXPERTS | NORMS | {"route", "rotary"},
}


def twins(model_type, dtype=torch.float16, oracle=None, sizes=None, **options):
    stock = build(model_type, dtype, **sizes or {})
    model = patch(copy.deepcopy(stock), backend="ascend", **options)
    return model, patch(stock, backend=oracle, **options) if oracle else stock.float()


def quick(cases, *chosen):
    return [pytest.param(*case, marks=() if case in chosen else pytest.mark.sweep) for case in cases]


@pytest.mark.parametrize(
    ("chip", "model_type"),
    quick(product(CHIPS, MODEL_TYPES), ("A5", "deepseek_v4"), ("A2", "deepseek_v32"), ("A3", "qwen3_moe")),
)
@pytest.mark.sampled
def test_three_steps_match_stock(ascend, chip, model_type):
    train_beside(*twins(model_type), 1e-2)
    streams = {"mhc", "mhc_backward"} if (model_type, chip) == ("deepseek_v4", "A5") else set()
    assert ascend.ran == NATIVE[model_type] | streams
    assert not ascend.ran & set(filter(ascend.fallbacks.get, ascend.fallbacks))


@on_a5
@pytest.mark.parametrize("model_type", quick(product(MODEL_TYPES), ("qwen3_moe",)))
def test_three_steps_in_mxfp8_match_the_reference(ascend, model_type):
    """Rounding to 8 bits blows any difference up to its own size, so all around it is stock on both sides."""
    pair = twins(
        model_type,
        oracle="reference",
        mxfp8=True,
        **dict.fromkeys(("attention", "hyper_connections", "dense"), False),
    )
    train_beside(*pair, 0.15)
    products = EXPERTS | {"mxfp8_linear", "mxfp8_linear_backward"}
    assert products <= ascend.ran and not products & set(ascend.fallbacks)
    assert calls["npu_grouped_dynamic_mx_quant"] and calls["npu_dynamic_mx_quant_with_dual_axis"]


@on_a2
def test_transposed_stacks_with_biases_and_idle_experts(ascend):
    stock = build("gpt_oss", torch.float32)
    model = patch(copy.deepcopy(stock), backend="ascend")
    train_beside(model, stock, 1e-4, length=2)
    stacks = [weight.grad for name, weight in model.named_parameters() if name.endswith("down_proj")]
    assert any(not expert.any() for stack in stacks for expert in stack)
    assert ascend.ran >= EXPERTS and calls["npu_clipped_swiglu"]


@on_a2
@pytest.mark.parametrize("mode", ["dense", "sparse"])
@pytest.mark.parametrize("model_type", ["deepseek_v4", "deepseek_v32"])
def test_an_indexer_learns_as_on_the_reference(ascend, model_type, mode):
    mask = (torch.arange(24) >= torch.tensor([[0], [5]])).long()
    pair = twins(model_type, oracle="reference", sizes={"index_topk": 24}, train_indexer=mode)
    train_beside(*pair, 1e-2, 1, attention_mask=mask)
    assert "indexer_kl" in ascend.ran and "indexer_kl" not in ascend.fallbacks


@on_a2
def test_lora_under_gradient_checkpointing(ascend):
    """The self-checks then run inside checkpointed layers."""
    config = peft.LoraConfig(r=4, target_parameters=["experts.gate_up_proj"], init_lora_weights=False)
    stock = build("qwen3_moe")
    stock.activation_checkpointing_enable()
    stock = peft.get_peft_model(stock, config)
    train_beside(patch(copy.deepcopy(stock), backend="ascend"), stock, 1e-2, 1)
    assert ascend.ran >= EXPERTS


@on_a5
@pytest.mark.parametrize("model_type", ["deepseek_v4", "deepseek_v32"])
def test_a_padded_batch_decodes_and_reads_its_layout_once_for_a_pass(ascend, model_type, monkeypatch):
    model, stock = twins(model_type)
    ids, mask = tokens(), (torch.arange(24) >= torch.tensor([[0], [5]])).long()

    @torch.no_grad()
    def decode(one):
        cache = one.eval()(ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True).past_key_values
        return one(ids[:, -1:], attention_mask=mask, cache=cache).logits

    with choosing_alike(model, stock):
        want, got = decode(stock), decode(model)
    assert relative_error(got, want.double()) < 1e-2

    reads, read = [], runs._read
    monkeypatch.setattr(runs, "_read", lambda *args: reads.append(1) or read(*args))
    calls.clear()
    model(ids, attention_mask=mask)
    assert len(reads) == 1 < calls["npu_lightning_indexer"]


def test_a_quantized_model_runs_on_every_chip(ascend, chip):
    packed = hmc_hf.quantize_model(build("qwen3_moe", torch.bfloat16)).eval()
    oracle = patch(copy.deepcopy(packed), backend="reference")
    with choosing_alike(patch(packed, backend="ascend"), oracle):
        want, got = (one(tokens()).logits for one in (oracle, packed))
    assert relative_error(got, want.double()) < 3e-2
    for row in rows(packed, "experts", "linear"):
        if row.precision == "mxfp8":
            assert row.backend == ("ascend" if chip == "A5" else "reference")
            assert chip == "A5" or "needs an Ascend A5" in row.reason


@on_a2
def test_the_report_says_what_fell_back_and_why(ascend):
    model, _ = twins("deepseek_v4", torch.float32)
    assert {row.backend for row in rows(model, "gate", "experts", "attention")} == {"ascend"}
    with pytest.warns(
        hmc_hf.FallbackWarning, match="mla is running on the reference backend instead of ascend"
    ):
        train_step(model)
    for kind, backend, reason in (
        ("experts", "ascend", ""),
        ("gate", "reference", "route ran on reference: torch_npu's gate has no sqrt-softplus score"),
        ("attention", "reference", "takes bfloat16 and float16, not torch.float32"),
        ("hyper_connection", "reference", "needs an Ascend A5, not Ascend910B3 (torch_npu 2.13.0)"),
        ("norm", "ascend", ""),
        ("linear", "reference", "only the CPU has fused kernels"),
    ):
        found = [row for row in rows(model, kind) if row.patched]
        assert found and all(row.backend == backend and reason in (row.reason or "") for row in found), kind


def compare_across_ranks(path, dtype, tolerance, adapted=False):
    def load(**options):
        model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype, **options)
        return (adapt(model) if adapted else model).train()

    sharding = DistributedConfig(fsdp_size=2, ep_size=2, ep_implementation="hmc_hf")
    model, stock, batches = patch(load(distributed_config=sharding), backend="ascend"), load(), tokens(2, 6)
    wants = [train_step(stock, ids[None]) for ids in batches]
    own, got = wants[dist.get_rank()], whole(train_step(model, batches[dist.get_rank()][None]))
    averaged = {name: (wants[0][name] + wants[1][name]) / 2 for name in own if name not in ("loss", "logits")}
    assert_close(got, own | averaged, tolerance)
    return model


def expert_parallel(path):
    warnings.simplefilter("ignore")
    with pytest.MonkeyPatch.context() as monkeypatch, ascend_backend(monkeypatch, "A3") as backend:
        compare_across_ranks(path, torch.float32, 1e-4)
        compare_across_ranks(path, torch.float32, 1e-4, adapted=True)
        assert backend.ran >= EXPERTS


@pytest.mark.slow
@pytest.mark.sweep  # that of hyper_multicore ends on these operators too
def test_expert_parallelism_over_gloo(tmp_path):
    wheel()
    build("qwen3_moe", torch.float32).save_pretrained(tmp_path)
    ranks.run(2, expert_parallel, tmp_path)
