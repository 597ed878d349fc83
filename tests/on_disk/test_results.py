"""A model whose experts stay on disk gives the bits of the resident one."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hmc_hf
from hmc_hf._on_disk.model_class import on_disk
from tests import tiny_models
from tests.hf import test_layouts
from tests.model_parity import assert_same, generate, padded, rows, tokens, train_step
from tests.on_disk.models import assert_equal, cache_of, saved, with_lora, with_slots
from tests.quantized_models import SAMPLES, assert_same_tensors, load, logits, quietly, tensors_in


def assert_runs_and_saves_alike(folder, tmp_path, **options):
    want, model = load(folder, **options), with_slots(folder, 3, **options)
    assert all(row.on_disk for row in rows(model, "experts")) and not cache_of(model).reads
    ids = tokens() % model.config.get_text_config().vocab_size
    assert_equal(logits(model, ids), logits(want, ids))
    want.save_pretrained(tmp_path / "want")
    model.save_pretrained(tmp_path / "got", max_shard_size="100KB")
    assert_same_tensors(tensors_in(tmp_path / "got"), tensors_in(tmp_path / "want"))
    assert (tmp_path / "got/config.json").read_text() == (tmp_path / "want/config.json").read_text()
    assert_equal(
        logits(load(tmp_path / "got", **options), ids), logits(load(tmp_path / "want", **options), ids)
    )


#: One for each way in which a family's files hold its experts.
LAYOUTS = ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss", "qwen3_vl_moe", "nemotron_h", "step3p7"]
LAYOUTS += ["inkling2_text", "deepseek_v4"]


@pytest.mark.parametrize("model_type", [name for name in LAYOUTS if name in tiny_models.MODEL_TYPES])
def test_split_and_stacked_families(model_type, tmp_path):
    assert_runs_and_saves_alike(saved(model_type), tmp_path)


@pytest.mark.parametrize("sample", sorted(path.name for path in SAMPLES.iterdir()))
def test_every_quantized_format(sample, tmp_path):
    assert_runs_and_saves_alike(SAMPLES / sample, tmp_path, activations="int8")


@pytest.mark.parametrize(("model_type", "format"), [("gpt_oss", "int4"), ("qwen3_vl_moe", "mxfp8")])
def test_packed_experts_that_their_family_holds_transposed(model_type, format, tmp_path):
    quietly(hmc_hf.quantize_model, tiny_models.build(model_type), format=format).save_pretrained(
        tmp_path / "in"
    )
    assert_runs_and_saves_alike(tmp_path / "in", tmp_path)


def test_scales_whose_blocks_are_ragged(tmp_path):
    plain = test_layouts.plain_checkpoint(tmp_path)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    writer = lambda shape: test_layouts.layouts.fp8(shape, (128, 128), name="weight_scale_inv")  # noqa: E731
    test_layouts.write(tmp_path, plain, config, writer)
    assert_runs_and_saves_alike(tmp_path, tmp_path / "out")


@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe"])
def test_a_pickled_checkpoint_and_another_dtype(model_type, tmp_path):
    torch.save(tensors_in(saved(model_type)), tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text((saved(model_type) / "config.json").read_text())
    assert_runs_and_saves_alike(tmp_path, tmp_path / "out", dtype=torch.bfloat16)


@pytest.mark.parametrize("options", [{"save_original_format": False}, {"variant": "tuned"}])
def test_options_of_saving(options, tmp_path):
    load(saved()).save_pretrained(tmp_path / "want", **options)
    with_slots(saved(), 1).save_pretrained(tmp_path / "got", **options)
    assert_same_tensors(tensors_in(tmp_path / "got"), tensors_in(tmp_path / "want"))
    assert_equal(logits(load(tmp_path / "got", variant=options.get("variant"))), logits(load(saved())))


@pytest.mark.parametrize("slots", [1, 5, 100])
def test_lora(slots, backend):
    folder, ids = saved("gpt_oss"), tokens(2, 40)
    model, want = (
        with_lora(one) for one in (with_slots(folder, slots, backend=backend), load(folder, backend=backend))
    )
    if slots == 5:
        model.gradient_checkpointing_enable()
    assert_equal(got := train_step(model, ids), train_step(want, ids))
    assert sum("experts" in name and grad.any().item() for name, grad in got.items()) >= 8


@pytest.mark.parametrize("options", [{}, {"mxfp8": True}, {"experts": False}])
def test_the_rest_of_the_model_trains_with_the_experts_biases(options):
    slots = 100 if "experts" in options else 2
    model, want = with_slots(saved("gpt_oss"), slots, **options), load(saved("gpt_oss"), **options)
    for name in on_disk(model):
        want.get_parameter(name).requires_grad_(False)
    compare = assert_same if "experts" in options else assert_equal  # stock's code sums in another order
    compare(got := train_step(model.train()), train_step(want.train()))
    assert any(name.endswith("experts.down_proj_bias") for name in got)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("slots", [1, 6])
def test_decoding_is_one_launch(slots, adapted, launches):
    wrap = with_lora if adapted else lambda model: model
    model, want = wrap(with_slots(saved(), slots)), generate(wrap(load(saved())), steps=8, **padded(6))
    launches.clear()
    assert_equal(generate(model, steps=8, **padded(6)), want)
    assert launches["step"] >= 7 and [row.patched for row in hmc_hf.patch_report(model).decoding] == [True]


def test_threads_and_copies_share_one_budget():
    model, batches = with_slots(saved(), 2), [tokens(seed=seed) for seed in range(6)]
    twin, want = copy.deepcopy(model), load(saved())
    assert cache_of(twin) is cache_of(model)
    with ThreadPoolExecutor(3) as threads:
        got = list(threads.map(logits, [model, twin] * 3, batches))
    assert_equal(got, [logits(want, ids) for ids in batches])


def test_a_hook_inside_the_experts_gets_stocks_code():
    model, want = load(saved(), max_resident="1GB"), load(saved())
    for one in (model, want):
        one.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda module, args, out: 2 * out)
    assert_equal(quietly(logits, model), quietly(logits, want))


@pytest.mark.sweep
def test_compiling():
    model = with_slots(saved(num_hidden_layers=1), 2)
    torch.testing.assert_close(logits(torch.compile(model, backend="aot_eager")), logits(model))


def test_diagnostics(tmp_path):
    model = load(saved(), max_resident="1GB")
    with hmc_hf.profile(model) as found:
        logits(model)
    assert any(row.stage == "read" for row in found.rows)
    with (
        hmc_hf.dump(model, tmp_path, layer=0, kernel="moe_ffn") as dumped,
        hmc_hf.watch_non_finite(model, tmp_path),
    ):
        logits(model)
    assert_equal(tensors_in(tmp_path)["input.down"], load(saved()).model.layers[0].mlp.experts.down_proj.data)
    small = with_slots(saved(), 1)
    with (
        pytest.warns(RuntimeWarning, match="max_resident"),
        hmc_hf.dump(small, tmp_path, kernel="moe_ffn") as dumped,
    ):
        logits(small)
    assert dumped.skipped
