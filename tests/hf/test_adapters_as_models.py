"""Every command takes an adapter's folder, and a quantized checkpoint."""

import pytest
import torch

import hmc_hf
from hmc_hf._bench import models
from hmc_hf._bench.measure import PATCHED, Setup, _prepare
from tests.adapters import run, save_adapter
from tests.finetuning import flags, save_chats, save_model
from tests.parity import assert_near
from tests.quantized_models import in_stock, load, logits, packed_names

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


@pytest.fixture
def moved(tmp_path):
    """An adapter that was trained in int4, on a base that has since moved; and its logits."""
    base = save_model(tmp_path / "base")
    model = hmc_hf.patch_model(hmc_hf.quantize_model(in_stock(base), format="int4"))
    tuned = save_adapter(model, base, tmp_path / "adapter", trained_on={"quantize": True, "format": "int4"})
    return tmp_path / "adapter", base.rename(tmp_path / "moved"), logits(tuned)


@pytest.mark.parametrize("options", [{}, {"format": "int4"}, {"format": "int8", "dtype": "float32"}])
def test_what_finetune_quantized_comes_back_the_same(options, tmp_path, no_plot):
    base, out = save_model(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "out"
    words = flags(model=base, data=save_chats(tmp_path / "c.jsonl"), output_dir=out, max_steps=1, **options)
    assert run(*words, "--quantize") == 0
    want = in_stock(base, dtype=options.get("dtype", "auto"))
    hmc_hf.quantize_model(want, format=options.get("format", "mxfp8"))
    for folder, dtype in ((out, "auto"), (out / "checkpoint-1", torch.float32)):
        got = hmc_hf.from_pretrained(folder, dtype=dtype).unload()
        assert packed_names(got) == packed_names(want)
        for name in (
            "model.layers.0.mlp.experts.down_proj",
            "model.layers.0.mlp.experts.down_proj_scale_inv",
        ):
            assert torch.equal(*(one.get_parameter(name).view(torch.uint8) for one in (got, want)))


def test_a_base_that_has_moved(moved, tmp_path, capsys):
    adapter, base, want = moved
    assert torch.equal(logits(load(adapter, base=base)), want)
    with pytest.raises(ValueError, match=r"hmc-hf quantize .* --format int4"):
        load(adapter, base=base, max_resident="1GB")
    assert run("quantize", base, tmp_path / "int4", "--format", "int4") == 0
    assert torch.equal(logits(load(adapter, base=tmp_path / "int4", max_resident="1GB")), want)
    for command, *words in (
        ("generate", "--max-new-tokens", 2),
        ("inspect", "--tokens", 16),
        ("profile", "--output-dir", tmp_path / "profile", "--tokens", 8),
        ("quantize", tmp_path / "merged"),
    ):
        assert run(command, adapter, *words) == 1 and "--base" in capsys.readouterr().err
        assert run(command, adapter, *words, "--base", base) == 0, capsys.readouterr().err
        assert run(command, base, *words, "--base", base) == 1 and "no adapter" in capsys.readouterr().err
    assert "backward" in (tmp_path / "profile/profile.txt").read_text()


def test_both_sides_of_a_benchmark_run_the_same_model(moved):
    adapter, base, want = moved
    setup = Setup(str(adapter), "float32", "cpu", "auto", False, 1, base=str(base))
    ours, theirs = (_prepare(setup, "prefill", 8, side)[0] for side in (PATCHED, "eager"))
    assert packed_names(ours) and not packed_names(theirs)
    assert torch.equal(logits(ours), want)
    assert_near(logits(theirs), want, 1e-4)


def test_a_quantized_checkpoint_is_profiled_and_benchmarked(tmp_path, capsys):
    folder = tmp_path / "int4"
    assert run("quantize", save_model(tmp_path / "base"), folder, "--format", "int4") == 0
    assert run("profile", folder, "--output-dir", tmp_path / "p", "--tokens", 8, "--activations", "int8") == 0
    assert "prefill" in capsys.readouterr().out
    assert run("profile", folder, "--output-dir", tmp_path / "p", "--workload", "train") == 1
    assert run("bench", folder, "--workloads", "train") == 1
    assert capsys.readouterr().err.count("packed weights are frozen") == 2
    models.check(models.named_by(str(folder)), torch.float32, False)
    setup = Setup(str(folder), "float32", "cpu", "auto", False, 1, activations="int8")
    assert [bool(packed_names(_prepare(setup, "decode", 8, side)[0])) for side in (PATCHED, "eager")] == [
        True,
        False,
    ]
