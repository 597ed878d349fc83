"""Families with hyper-connections or sparse attention, against stock transformers."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import hmc_hf
import hmc_kernels
from hmc_hf._loading import auto_class
from hmc_patches.families.architectures import HYPER_CONNECTIONS, SPARSE_ATTENTION
from hmc_patches.families.specs import Stock
from tests import tiny_models
from tests.model_parity import TOLERANCE, assert_same, generate, patch, rows, tokens, train_step, twins
from tests.parity import assert_near, relative_error

MAIN = ["deepseek_v4", "glm5_next", "deepseek_v32", "glm_moe_dsa"]
every_family = pytest.mark.parametrize("model_type", sorted({*HYPER_CONNECTIONS, *SPARSE_ATTENTION}))
main_families = pytest.mark.parametrize("model_type", MAIN)


def assert_as_the_table_says(model, model_type):
    for kind, table in (("hyper_connection", HYPER_CONNECTIONS), ("attention", SPARSE_ATTENTION)):
        found = {type(model.get_submodule(row.module)).__name__: row.reason for row in rows(model, kind)}
        classes = table.get(model_type, {})
        assert found == {
            name: row.reason if isinstance(row, Stock) else None for name, row in classes.items()
        }


def fused(table, model_type, suffix):
    return any(
        name.endswith(suffix) and not isinstance(row, Stock)
        for name, row in table.get(model_type, {}).items()
    )


@every_family
def test_it_is_patched_as_the_table_says(model_type, launches):
    stock, patched = twins(model_type)
    assert_as_the_table_says(patched, model_type)
    with warnings.catch_warnings():
        warnings.simplefilter("error", hmc_hf.FallbackWarning)
        assert_same(train_step(patched), train_step(stock))
    assert bool(launches["mhc_backward"]) == fused(HYPER_CONNECTIONS, model_type, "Connection")
    assert bool(launches["mla_backward"]) == fused(SPARSE_ATTENTION, model_type, "Attention")
    assert bool(launches["indexer"]) == fused(SPARSE_ATTENTION, model_type, "Indexer")


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", [*MAIN, "axk2", "dots3_note_text", "hy_v4", "mistral_large4"])
def test_the_probes_pass_at_the_published_size(model_type):
    config = transformers.CONFIG_MAPPING[model_type]()
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    assert_as_the_table_says(patch(model, gates=False, experts=False, dense=False), model_type)


def test_no_other_family_has_such_modules():
    for model_type in set(tiny_models.MODEL_TYPES) - {*HYPER_CONNECTIONS, *SPARSE_ATTENTION}:
        config = tiny_models.tiny_config(model_type)
        with torch.device("meta"):
            assert not rows(auto_class(config).from_config(config), "hyper_connection", "attention"), (
                model_type
            )


@main_families
def test_every_backend_and_build(model_type, backend):
    stock, patched = twins(model_type, backend=backend)
    assert_same(train_step(patched), train_step(stock))
    assert_same(generate(patched, tokens(1, 11), 3), generate(stock, tokens(1, 11), 3))


def test_the_fused_boundary_runs_once_in_each_layer(launches):
    train_step(twins("deepseek_v4")[1])
    assert launches["mhc"] == launches["mhc_backward"] == 4 * 3 + 1
    assert launches["mla"] == launches["mla_backward"] == 4


@pytest.mark.parametrize("model_type", ["deepseek_v4", "glm5_next"])
def test_mixes_that_are_far_from_symmetric(model_type, monkeypatch):
    stock = tiny_models.build(model_type)
    for name, parameter in stock.named_parameters():
        if name.endswith("_hc.base"):
            parameter.detach().normal_(std=2)
    patched, want = patch(copy.deepcopy(stock)), train_step(stock)
    assert_same(train_step(patched), want)
    post = hmc_kernels.mhc_post
    monkeypatch.setattr(
        "hmc_patches.modules.hyper_layers.mhc_post", lambda x, comb, *a, **k: post(x, comb.mT, *a, **k)
    )
    with pytest.raises(AssertionError):
        assert_same(train_step(patched), want)


@pytest.mark.parametrize("model_type", [*MAIN, "hy_v4", "qwen4_exp_text"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("short", [3, 5])
@pytest.mark.sampled
def test_padding(model_type, side, short):
    stock, patched = twins(model_type)
    mask = torch.arange(37) < torch.tensor([[short], [37]])
    mask = mask.flip(1) if side == "left" else mask
    ids = tokens(2, 37, seed=2) * mask  # clear of the clamp: see `tokens`
    labels = ids.masked_fill(~(mask & mask.roll(1, 1)), -100)
    assert_same(*(train_step(m, ids, attention_mask=mask.long(), labels=labels) for m in (patched, stock)))
    assert_same(*(generate(m, ids, 6, attention_mask=mask.long()) for m in (patched, stock)))


@main_families
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"use_cache": False}, {"prefill_chunk_size": 5}])
@pytest.mark.sampled
def test_ways_to_generate(model_type, options):
    stock, patched = twins(model_type)
    assert_same(*(generate(model, tokens(2, 13), 12, **options) for model in (patched, stock)))


@pytest.mark.filterwarnings("ignore::hmc_kernels.FallbackWarning")
@main_families
def test_a_static_cache(model_type):
    stock, patched = twins(model_type)
    assert_same(*(generate(m, tokens(2, 5), 12, cache_implementation="static") for m in (patched, stock)))


@main_families
def test_hidden_states_and_hooks_on_layers(model_type):
    def run(model):
        seen = {}
        for name, module in model.named_modules():
            if type(module).__name__.endswith(("DecoderLayer", "Attention")) and "visual" not in name:
                module.register_forward_hook(
                    lambda _, args, out, name=name: seen.update(
                        {name: out[0] if isinstance(out, tuple) else out}
                    )
                )
        states = model(input_ids=tokens(), output_hidden_states=True).hidden_states
        return seen | {f"state {i}": state for i, state in enumerate(states)}

    stock, patched = twins(model_type)
    want = run(stock)
    assert len(want) == 13
    assert_same(run(patched), want)


@pytest.mark.filterwarnings("ignore::hmc_kernels.FallbackWarning")
@pytest.mark.parametrize(
    "child",
    ["attn_hc", "ffn_hc", "ffn_hc.input_norm", "post_attention_layernorm"]
    + [f"self_attn.{name}" for name in ("q_b_norm", "o_a_proj", "compressor", "compressor.indexer.scorer")],
)
def test_a_hook_on_a_part_that_is_fused_away_still_acts(child):
    def change(_, args, out):
        return (-out[0], *out[1:]) if isinstance(out, tuple) else -out

    stock, patched = twins("deepseek_v4")
    ids = tokens(seed=2)  # clear of the clamp: see `tokens`
    before = train_step(stock, ids)["logits"]
    for model in (stock, patched):
        model.model.layers[1].get_submodule(child).register_forward_hook(change)
    want = train_step(stock, ids)
    assert not torch.allclose(want["logits"], before)
    assert_same(train_step(patched, ids), want)


@main_families
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(model_type, reentrant):
    stock, patched = twins(model_type)
    patched.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert_same(train_step(patched), train_step(stock))


@pytest.mark.filterwarnings("ignore::hmc_kernels.FallbackWarning")
@pytest.mark.parametrize("model_type", ["deepseek_v4", "deepseek_v32", "hy_v4"])
def test_a_device_map_with_disk_offload(model_type, tmp_path, launches):
    stock = tiny_models.build(model_type)
    stock.save_pretrained(tmp_path / "model")
    device_map = {f"model.{name}": "cpu" for name, _ in stock.model.named_children() if name != "layers"}
    device_map |= {f"model.layers.{i}": place for i, place in enumerate(["cpu", "disk", "disk", "cpu"])}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=device_map | {"lm_head": "cpu"}, offload_folder=tmp_path / "offload"
    )
    patch(model, backend="cpu", strict=True)
    assert_same(generate(model, tokens(1, 13)), generate(stock, tokens(1, 13)))
    assert launches["mla"] == 5 * (4 if model_type == "deepseek_v4" else 2)


@main_families
def test_copies_saved_files_and_unpatching(model_type, tmp_path, launches):
    stock, patched = twins(model_type)
    for name, model in (("stock", stock), ("patched", patched)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    twin, want = pickle.loads(pickle.dumps(patched)), train_step(stock)
    assert_same(train_step(hmc_hf.unpatch_model(patched)), want)
    assert not launches
    assert_same(train_step(twin), want)
    assert launches["mla"]


@main_families
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.sampled
def test_bf16_is_as_near_to_float32_as_stocks(model_type, autocast):
    # Every expert and every key is chosen, so that rounding cannot change a choice.
    everything = {"num_experts_per_tok": 8, "index_topk": 24} | (
        {} if model_type == "deepseek_v4" else {"n_group": 1}
    )
    exact = train_step(tiny_models.build(model_type, **everything))
    stock, patched = twins(model_type, torch.float32 if autocast else torch.bfloat16, **everything)
    patch(patched, backend="cpu", experts=not autocast)  # autocast leaves stock's experts in float32
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        got, want = train_step(patched), train_step(stock)
    assert {name: t.dtype for name, t in got.items()} == {name: t.dtype for name, t in want.items()}
    ours, theirs = (torch.tensor([relative_error(side[n], exact[n]) for n in exact]) for side in (got, want))
    assert ours.nanmedian() <= 1.15 * theirs.nanmedian()


@pytest.mark.parametrize("model_type", ["deepseek_v4", "deepseek_v32"])
@pytest.mark.parametrize(
    ("overrides", "call", "reason"),
    [({}, {"output_attentions": True}, "output_attentions"), ({"attention_dropout": 0.3}, {}, "dropout")],
)
def test_what_the_kernel_cannot_serve_falls_back_for_that_call(model_type, overrides, call, reason, launches):
    stock, patched = twins(model_type, attn_implementation="eager", **overrides)
    with pytest.warns(hmc_hf.FallbackWarning, match=reason) as caught:
        assert_same(train_step(patched, **call), train_step(stock, **call))
    assert len(caught) == 1 and not launches["mla"]
    if call:
        got, want = (torch.cat(m(input_ids=tokens(), **call).attentions, -1) for m in (patched, stock))
        assert_near(got, want, TOLERANCE)
    patched.eval()(input_ids=tokens())
    assert launches["mla"] == 4


def test_a_custom_mask_falls_back():
    stock, patched = twins("deepseek_v4")
    masks = {"sliding_attention": torch.randn(2, 1, 24, 24), "compression": torch.arange(25).expand(2, -1)}
    with pytest.warns(hmc_hf.FallbackWarning, match="mask is custom"):
        assert_same(train_step(patched, attention_mask=masks), train_step(stock, attention_mask=masks))


def test_an_adapter_on_kv_b_proj_is_not_skipped():
    peft = pytest.importorskip("peft")
    stock, patched = twins("deepseek_v32")
    for model in (stock, patched):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(
            peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False), model
        )
    with pytest.warns(hmc_hf.FallbackWarning, match="kv_b_proj has an adapter"):
        assert_same(train_step(patched), train_step(stock))
    assert sum("kv_b_proj" in (row.reason or "") for row in rows(patched, "attention")) == 4


def test_auto_keeps_stocks_form_where_it_does_less_arithmetic(launches):
    stock, patched = twins("deepseek_v32", backend="auto", kv_lora_rank=256, index_topk=16)
    patch(patched, decoding=False)
    assert_same(generate(patched, tokens(1, 20), 3), generate(stock, tokens(1, 20), 3))
    assert launches["mla"] == 2 * 4  # the prompt is dense, and the two steps after it are absorbed


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        sizes = [t.numel() for t in torch.utils._pytree.tree_leaves(out) if isinstance(t, torch.Tensor)]
        self.values = max([self.values, *sizes])
        return out


@pytest.mark.parametrize("model_type", ["deepseek_v4", "deepseek_v32"])
@pytest.mark.parametrize("packed", [False, True])
def test_nothing_grows_with_the_square_of_the_length(model_type, packed):
    _, patched = twins(model_type)
    call = {"cu_seq_lens_q": torch.tensor([0, 100, 4000])} if packed else {}
    with Largest() as largest:
        train_step(patched, tokens(1, 4000), **call)
    assert largest.values <= 4000 * 600  # its widest rows


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["deepseek_v4", "deepseek_v32"])
@pytest.mark.sampled("deepseek_v4")
def test_it_compiles_whole(model_type):
    torch.compiler.reset()
    layers = {"num_hidden_layers": 2}
    if model_type == "deepseek_v4":
        layers |= {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]}
        layers |= {"mlp_layer_types": ["hash_moe", "moe"]}
    stock, patched = twins(model_type, **layers)
    patched.compile(backend="aot_eager", fullgraph=True)
    for length in (24, 37):
        assert_same(train_step(patched, tokens(2, length)), train_step(stock, tokens(2, length)))


@pytest.mark.parametrize(
    ("model_type", "name", "patched_class"),
    [
        ("deepseek_v4", "DeepseekV4HyperConnection", "DeepseekV4HyperConnection"),
        ("deepseek_v4", "DeepseekV4DecoderLayer", "DeepseekV4DecoderLayer"),
        ("deepseek_v4", "DeepseekV4IndexerScorer", "DeepseekV4Indexer"),
        ("deepseek_v4", "eager_attention_forward", "DeepseekV4Attention"),
        ("deepseek_v32", "eager_attention_forward", "DeepseekV32Attention"),
        ("deepseek_v32", "select_topk_indices", "DeepseekV32Indexer"),
    ],
)
def test_a_release_that_changes_the_mathematics_is_caught(model_type, name, patched_class, monkeypatch):
    source = getattr(getattr(transformers.models, model_type), f"modeling_{model_type}")
    owner, attribute = (getattr(source, name), "forward") if name[0] == "D" else (source, name)
    function = getattr(owner, attribute)

    def changed(*args, **kwargs):
        if name == "select_topk_indices":
            return function(
                args[0].masked_fill(args[0].isfinite(), 0) - args[0].nan_to_num(neginf=0), *args[1:]
            )
        out = function(*args, **kwargs)
        return (-out[0], *out[1:]) if isinstance(out, tuple) else -out

    monkeypatch.setattr(owner, attribute, changed)
    stock, patched = twins(model_type, attn_implementation="eager", fresh=True)
    found = rows(patched, "hyper_connection", "attention")
    left = {type(patched.get_submodule(row.module)).__name__: row.reason for row in found if not row.patched}
    assert transformers.__version__ in left[patched_class]
    assert_same(train_step(patched), train_step(stock))


@pytest.mark.parametrize("model_type", ["deepseek_v4", "deepseek_v32"])
def test_speculative_decoding_and_holes_in_the_mask(model_type):
    stock, patched = twins(model_type)
    mask = torch.cat((torch.ones(2, 1), torch.rand(2, 23) > 0.3), 1).long()
    assert_same(*(train_step(model, attention_mask=mask) for model in (patched, stock)))
    prompt = tokens(1, 7).repeat(1, 3)
    assert_same(*(generate(model, prompt, 14, prompt_lookup_num_tokens=4) for model in (patched, stock)))


def test_a_hyper_connection_still_runs_after_its_class_is_renamed():
    stock, patched = twins("deepseek_v4")
    for model in (stock, patched):
        mixer = model.model.layers[1].ffn_hc
        torch.nn.utils.parametrize.register_parametrization(mixer, "fn", torch.nn.Tanh())
    assert_same(train_step(patched), train_step(stock))


def renamed(model):
    """Each module with parameters gets a subclass with another name, as under FSDP."""
    for module in filter(lambda module: list(module.parameters()), model.modules()):
        module.__class__ = type(f"Wrapped{type(module).__name__}", (type(module),), {})
    return model


@main_families
def test_the_report_follows_a_class_that_is_renamed(model_type):
    stock, patched = twins(model_type)

    def listed():  # without the reasons: a renamed kv_b_proj is no longer absorbed, and the report says so
        return [(row.module, row.kind, row.backend) for row in hmc_hf.patch_report(patched).rows]

    before = listed()
    renamed(patched)
    assert listed() == before
    assert_same(train_step(patched), train_step(stock))


@main_families
def test_a_class_that_is_renamed_is_unpatched_and_keeps_its_name(model_type, launches):
    stock, patched = twins(model_type)
    names = [type(module).__name__ for module in renamed(patched).modules()]
    hmc_hf.unpatch_model(patched)
    assert [type(module).__name__ for module in patched.modules()] == names
    launches.clear()
    assert_same(train_step(patched), train_step(stock))
    assert not launches


def test_a_parametrization_outlives_the_patch():
    stock, patched = twins("deepseek_v4")
    mixers = [model.model.layers[1].ffn_hc for model in (stock, patched)]
    for mixer in mixers:
        torch.nn.utils.parametrize.register_parametrization(mixer, "fn", torch.nn.Tanh())
    hmc_hf.unpatch_model(patched)
    assert_same(train_step(patched), train_step(stock))
    for mixer in mixers:
        torch.nn.utils.parametrize.remove_parametrizations(mixer, "fn")
    assert type(mixers[1]) is type(mixers[0])


@main_families
def test_patching_again_after_a_class_is_renamed_gives_the_same_model(model_type):
    stock, patched = twins(model_type)
    hmc_hf.patch_model(renamed(patched))
    norm = next(row for row in rows(patched, "norm") if row.module.endswith("input_layernorm"))
    assert "subclassed it since it was patched" in norm.reason
    want = train_step(stock)
    assert_same(train_step(patched), want)
    hmc_hf.patch_model(hmc_hf.unpatch_model(patched))
    assert next(row for row in rows(patched, "norm") if row.module == norm.module).patched
    assert_same(train_step(patched), want)
