import warnings

import pytest
import torch
import transformers
from torch import nn

import hmc_hf
from hmc_kernels._backends.cpu import library
from hmc_patches import patcher
from tests import tiny_models
from tests.model_parity import assert_same, patch, rows, train_step, twins


@pytest.fixture
def model():
    return tiny_models.build("granitemoe")


def state(model):
    """All that patching may touch."""
    return [(type(module), set(vars(module)), id(vars(module).get("config"))) for module in model.modules()]


def test_it_works_in_place_and_keeps_the_parameters(model):
    parameters, text, generator = dict(model.named_parameters()), repr(model), torch.get_rng_state()
    assert patch(model) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters.values(), strict=True))
    assert list(model.state_dict()) == list(parameters) and repr(model) == text
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_model_that_is_fully_served_gets_no_warning(model):
    with warnings.catch_warnings():
        warnings.simplefilter("error", hmc_hf.FallbackWarning)
        train_step(hmc_hf.patch_model(model, backend="cpu", strict=True))
    assert all(row.patched for row in hmc_hf.patch_report(model).rows)


def test_a_model_with_the_same_config_is_untouched(model, launches):
    other = type(model)(model.config)
    patch(model)
    train_step(other)
    assert not launches and not any(row.patched for row in hmc_hf.patch_report(other).rows)


def test_patching_twice_and_unpatching_leaves_stock(model, launches):
    before, want = state(model), train_step(model)
    once = hmc_hf.patch_report(patch(model))
    assert hmc_hf.patch_report(patch(model)) == once
    assert_same(train_step(model), want)
    assert launches["route"] == 4
    assert hmc_hf.unpatch_model(hmc_hf.unpatch_model(model)) is model
    assert state(model) == before
    assert_same(train_step(model), want, tolerance=1e-6)
    assert launches["route"] == 4


@pytest.mark.parametrize(
    ("option", "kinds", "kernel"),
    [
        ("gates", {"gate"}, "route"),
        ("experts", {"experts"}, "moe_ffn"),
        ("dense", {"norm", "linear", "dense_attention"}, "rms_norm"),
    ],
)
def test_an_option_leaves_its_modules_stock(option, kinds, kernel, launches):
    stock, patched = twins("granitemoe")
    patch(patched, backend="cpu", strict=True, **{option: False})
    left = {(row.kind, row.reason) for row in hmc_hf.patch_report(patched).rows if not row.patched}
    assert left == {(kind, f"{option}=False") for kind in kinds}
    assert_same(train_step(patched), train_step(stock))
    assert launches and not launches[kernel]


def test_the_reference_backend_launches_no_kernel(model, launches):
    train_step(patch(model, backend="reference"))
    assert not launches and {row.backend for row in rows(model, "gate", "experts")} == {"reference"}


def test_strict_names_what_would_stay_stock_and_changes_nothing():
    model = tiny_models.build("phimoe")
    before = state(model)
    with pytest.raises(RuntimeError, match=r"model\.layers\.\*\.mlp\.router.*sparsemixer"):
        hmc_hf.patch_model(model, strict=True)
    assert state(model) == before
    with pytest.warns(hmc_hf.FallbackWarning, match="sparsemixer"):
        hmc_hf.patch_model(model)


def test_an_interruption_leaves_the_model_as_it_was(model, monkeypatch):
    patch(model, experts=False)
    before, report, install, calls = state(model), hmc_hf.patch_report(model), patcher._set, iter(range(999))

    def interrupted(step):
        if next(calls) == 20:
            raise KeyboardInterrupt
        install(step)

    monkeypatch.setattr(patcher, "_set", interrupted)
    with pytest.raises(KeyboardInterrupt):
        patch(model, gates=False)
    assert state(model) == before and hmc_hf.patch_report(model) == report


def test_nothing_to_patch_is_a_warning():
    with pytest.warns(hmc_hf.FallbackWarning, match="nothing to patch in this Conv1d"):
        model = hmc_hf.patch_model(nn.Conv1d(1, 1, 1))
    assert "No module" in str(hmc_hf.patch_report(model))
    config = transformers.LlamaConfig(hidden_size=32, intermediate_size=8, num_hidden_layers=1, vocab_size=8)
    with pytest.warns(hmc_hf.FallbackWarning, match="no gates or experts"):
        hmc_hf.patch_model(transformers.LlamaForCausalLM(config))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "tpu"}, ValueError, "unknown backend 'tpu'"),
        ({"expert": False}, TypeError, "'expert'"),
        ({"gates": "no"}, TypeError, "gates must be True or False"),
        ({"mxfp8": "yes"}, TypeError, "mxfp8 must be True or False"),
    ],
)
def test_bad_options_are_named(model, options, error, message):
    before = state(model)
    with pytest.raises(error, match=message):
        hmc_hf.patch_model(model, **options)
    assert state(model) == before


@pytest.mark.parametrize("function", [hmc_hf.patch_model, hmc_hf.patch_report, hmc_hf.unpatch_model])
def test_a_name_is_not_a_model(function):
    with pytest.raises(TypeError, match="not str"):
        function("ibm-granite/granite-3.1-1b-a400m-instruct")


def test_without_the_kernels_it_runs_on_the_reference_and_says_so(model, tmp_path, monkeypatch):
    want = train_step(model)
    monkeypatch.setenv("HMC_CPU_LIBRARY_DIR", str(tmp_path))
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    with pytest.raises(ValueError, match="not built"):
        hmc_hf.patch_model(model, backend="cpu")
    with pytest.warns(hmc_hf.FallbackWarning, match="reference backend: the CPU kernels are not built"):
        assert_same(train_step(hmc_hf.patch_model(model)), want)
    assert {row.backend for row in rows(model, "gate", "experts")} == {"reference"}


def test_the_report_prints_like_layers_on_one_line(model):
    assert all("has not been called" in row.reason for row in hmc_hf.patch_report(model).rows)
    report = hmc_hf.patch_report(patch(model, backend="cpu", gates=False))
    lines = [line.split() for line in str(report).splitlines()]
    assert ["model.layers.*.block_sparse_moe.experts", "4", "experts", "cpu"] in lines
    assert ["model.layers.*.block_sparse_moe.router", "4", "gate", "stock", "gates=False"] in lines
    assert " ".join(lines[-1]) == f"{len(report.rows) - 4} of {len(report.rows)} modules patched"
