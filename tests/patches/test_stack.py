"""A patched model under the rest of transformers and accelerate."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import hmc_hf
from tests import tiny_models
from tests.model_parity import TOLERANCE, assert_same, generate, patch, rows, tokens, train_step, twins
from tests.parity import assert_near, relative_error

some_families = pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_moe", "deepseek_v3", "gpt_oss"])


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=tokens()).logits


@some_families
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding(model_type, side):
    stock, patched = twins(model_type)
    mask = torch.arange(53) < torch.tensor([[5], [53]])
    mask = mask.flip(1) if side == "left" else mask
    ids = tokens(2, 53) * mask
    labels = ids.masked_fill(~(mask & mask.roll(1, 1)), -100)
    got, want = (train_step(m, ids, attention_mask=mask.long(), labels=labels) for m in (patched, stock))
    assert_same(got, want)
    assert_same(*(generate(m, ids, attention_mask=mask.long()) for m in (patched, stock)))


@some_families
@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"cache_implementation": "static"}, {"use_cache": False}]
)
def test_ways_to_generate(model_type, options):
    stock, patched = twins(model_type)
    assert_same(*(generate(model, tokens(2, 49), **options) for model in (patched, stock)))


@some_families
def test_autocast(model_type, launches):
    # Every token goes to every expert, so that rounding cannot change the routing.
    stock, patched = twins(model_type, num_experts_per_tok=8, n_group=1)
    exact = train_step(stock)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = train_step(patched), train_step(stock)
    assert launches["moe_backward"]
    assert {name: t.dtype for name, t in got.items()} == {name: t.dtype for name, t in want.items()}
    for name in want:
        assert relative_error(got[name], exact[name]) < 0.01 + 2 * relative_error(want[name], exact[name]), (
            name
        )


@some_families
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(model_type, reentrant, launches):
    stock, patched = twins(model_type)
    patched.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert_same(train_step(patched), train_step(stock))
    assert launches["route"] == 2 * launches["route_backward"] > 0


def test_gradients_accumulate():
    stock, patched = twins("granitemoe")
    for model in (stock, patched):
        for seed in range(3):
            model(input_ids=tokens(seed=seed), labels=tokens(seed=seed)).loss.backward()
    assert_same(*({name: p.grad for name, p in model.named_parameters()} for model in (patched, stock)))


@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_moe", "mixtral", "gpt_oss", "deepseek_v4"])
@pytest.mark.parametrize("used_before", [False, True])
def test_router_logits_and_the_balancing_loss(model_type, used_before):
    stock, patched = (tiny_models.build(model_type, router_aux_loss_coef=1.0) for _ in range(2))
    if used_before:  # transformers installs the hooks that record the logits at first use
        patched(input_ids=tokens(), output_router_logits=True)
    patch(patched)
    got, want = (model(input_ids=tokens(), output_router_logits=True) for model in (patched, stock))
    assert len(want.router_logits) > 0
    assert_near(torch.stack(got.router_logits), torch.stack(want.router_logits), TOLERANCE)
    assert_near(got.aux_loss, want.aux_loss, TOLERANCE)
    balanced = train_step(patched, output_router_logits=True)
    assert_same(balanced, train_step(stock, output_router_logits=True))
    assert balanced["loss"] > train_step(patched)["loss"] + 0.5


def test_hooks_see_what_they_saw():
    def record(model):
        seen = {}
        for name, module in model.named_modules():
            if name.endswith(("experts", "layernorm", "q_proj", "mlp")):
                module.register_forward_hook(lambda _, args, out, name=name: seen.update({name: out}))
        return seen

    stock, patched = tiny_models.build("qwen3_moe"), tiny_models.build("qwen3_moe")
    want, got = record(stock), record(patched)
    logits(stock), logits(patch(patched))
    assert len(want) == 20
    assert_same(got, want)


@some_families
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(model_type, clone, launches):
    stock, patched = twins(model_type)
    twin, report = clone(patched), hmc_hf.patch_report(patched)
    hmc_hf.unpatch_model(patched)
    for parameter in patched.parameters():
        parameter.detach().zero_()
    assert hmc_hf.patch_report(twin) == report
    assert_same(train_step(twin), train_step(stock))
    assert launches["moe"] and launches["route"] and launches["rms_norm"]
    hmc_hf.unpatch_model(twin)
    assert all(module.config is twin.config for module in twin.modules() if hasattr(module, "down_proj_bias"))
    assert torch.equal(logits(twin), logits(stock))


@pytest.mark.sweep
def test_a_pickle_opens_in_a_process_that_has_not_imported_us(tmp_path):
    stock, patched = twins("granitemoe")
    torch.save((patched.eval(), tokens(), logits(stock)), tmp_path / "model.pt")
    code = (
        "import sys, torch; model, ids, want = torch.load(sys.argv[1], weights_only=False);"
        "torch.testing.assert_close(model(ids).logits, want)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True)


@some_families
def test_it_saves_the_same_files(model_type, tmp_path):
    files = []
    for name, model in zip(("stock", "patched"), twins(model_type), strict=True):
        model.save_pretrained(tmp_path / name)
        files.append({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()})
    assert "model.safetensors" in files[0]
    assert files[0] == files[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casting_after_patching(dtype, launches):
    stock, patched = twins("granitemoe", backend="auto", num_experts_per_tok=8)
    got, want = logits(patched.to(dtype)), logits(stock.to(dtype))
    assert got.dtype == dtype and launches["route"]
    assert relative_error(got, want.double()) < 0.02


def test_float64_runs_on_the_reference_and_says_so():
    stock, patched = twins("granitemoe", backend="auto", experts_implementation="eager")
    assert {(row.backend, "float64" in row.reason) for row in rows(patched.double(), "experts")} == {
        ("reference", True)
    }
    with pytest.warns(hmc_hf.FallbackWarning, match="float64"):
        assert_same(train_step(patched), train_step(stock.double()))


def test_patching_on_the_meta_device_before_the_weights_arrive(launches):
    stock = tiny_models.build("deepseek_v3")
    patched = patch(copy.deepcopy(stock).to("meta"), backend="cpu", strict=True).to_empty(device="cpu")
    patched.load_state_dict(stock.state_dict())
    for name, buffer in stock.named_buffers():
        patched.get_buffer(name).copy_(buffer)
    assert_same(train_step(patched), train_step(stock))
    assert launches["moe"]


@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_moe", "ernie4_5_moe", "afmoe", "gpt_oss"])
def test_a_device_map_with_disk_offload(model_type, tmp_path, launches):
    stock = tiny_models.build(model_type)
    stock.save_pretrained(tmp_path / "model")
    device_map = {name: "cpu" for name, _ in stock.model.named_children() if name != "layers"}
    device_map = {f"model.{name}": place for name, place in device_map.items()} | {"lm_head": "cpu"}
    device_map |= {f"model.layers.{i}": place for i, place in enumerate(["cpu", "disk", "cpu", "disk"])}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=device_map, offload_folder=tmp_path / "offload"
    )
    patch(model, backend="cpu", strict=True)
    assert all(p.is_meta for p in model.model.layers[3].parameters())
    assert_same(generate(model, tokens(1, 9)), generate(stock, tokens(1, 9)))
    assert launches["moe"] == launches["route"] == 5 * len(rows(model, "experts"))
    launches.clear()
    assert_near(logits(hmc_hf.unpatch_model(model)), logits(stock), TOLERANCE)
    assert not launches


@pytest.mark.parametrize("patch_first", [False, True])
def test_cpu_offload(patch_first, launches):
    from accelerate import cpu_offload
    from accelerate.hooks import remove_hook_from_module

    stock, model = tiny_models.build("qwen3_moe"), tiny_models.build("qwen3_moe")
    steps = [
        lambda: patch(model, backend="cpu", strict=True),
        lambda: cpu_offload(model, torch.device("cpu")),
    ]
    for step in steps if patch_first else steps[::-1]:
        step()
    assert_near(logits(model), logits(stock), TOLERANCE)
    assert launches["moe"] == launches["route"] == 4
    remove_hook_from_module(model, recurse=True)
    assert_near(logits(model), logits(stock), TOLERANCE)
    assert launches["moe"] == launches["route"] == 8
