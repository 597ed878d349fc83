"""Experts on the CPU beside a stand-in for an accelerator, and accelerate's own offload."""

import functools

import pytest
import torch

import hmc_hf
from hmc_hf._device_maps import without_overlaps
from hmc_kernels._backends.cpu import library
from hmc_patches.core import state
from tests import ranks, tiny_models
from tests.model_parity import assert_same, rows, tokens, train_step
from tests.on_disk.models import assert_equal, saved, with_lora
from tests.parity import assert_near
from tests.quantized_models import SAMPLES, load, logits


def train_beside_a_device(folder):
    from tests.on_disk import stand_in

    stand_in.install()
    state._READABLE += (stand_in.OnDevice,)  # a real device's tensors are plain ones
    placed = functools.partial(load, folder, use_kernels=False)  # that library knows each device by name
    want = train_step(with_lora(placed()))
    experts = {f"model.layers.{layer}.mlp.experts": "cpu" for layer in range(2)}
    launched, launch = [], library.launch
    library.launch = lambda kernel, args: launched.append(kernel) or launch(kernel, args)
    for place, crosses in (
        (lambda: with_lora(placed(device_map={"": stand_in.DEVICE} | experts)), "activations"),
        (lambda: with_lora(placed(device_map=stand_in.DEVICE, max_resident="150KB")), "activations"),
        (lambda: with_lora(placed(max_resident="150KB")).to(stand_in.DEVICE), "adapters too"),
    ):
        stand_in.crossed.clear()
        model, ids = place(), tokens().to(stand_in.DEVICE)
        assert {row.backend for row in rows(model, "experts")} == {"cpu"}
        assert model.get_input_embeddings().weight.device == torch.device(stand_in.DEVICE)
        assert all(len(shape) < 3 for shape in stand_in.crossed)  # no stack, even while it loaded
        stand_in.crossed.clear()
        launched.clear()
        got = train_step(model, ids)
        assert launched.count("hmc_moe_forward") == launched.count("hmc_moe_backward") == 2
        assert crosses != "activations" or {shape[0] for shape in stand_in.crossed if shape} == {ids.numel()}
        assert_same({name: value.cpu() for name, value in got.items()}, want)
    model = hmc_hf.unpatch_model(placed(device_map={"": stand_in.DEVICE} | experts))
    assert model.model.layers[0].mlp.experts._hf_hook.execution_device == stand_in.DEVICE


@pytest.mark.skipif(
    not hasattr(torch._C, "_acc"), reason="this torch has no devices that are written in Python"
)
def test_experts_run_on_the_cpu_and_only_activations_cross():
    codes, output = ranks.start(1, train_beside_a_device, saved(num_hidden_layers=2))
    assert not any(codes), output


def test_a_nested_map_becomes_one_without_overlaps():
    model = tiny_models.build("qwen3_moe", num_hidden_layers=2)
    flat = without_overlaps(model, {"": 0, "model.layers.1": 1, "model.layers.1.mlp.experts": "cpu"})
    for name, _ in (*model.named_parameters(), *model.named_buffers()):
        (device,) = [device for key, device in flat.items() if f"{name}.".startswith(f"{key}.")]
        assert device == ("cpu" if "layers.1.mlp.experts" in name else int("layers.1" in name))


def offloaded(folder, tmp_path, **options):
    names = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    device_map = dict.fromkeys(names, "cpu") | {"model.layers.1": "disk"}
    return load(folder, device_map=device_map, offload_folder=tmp_path / "offload", **options)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe", "packed"])
def test_lora_under_accelerates_disk_offload(kind, checkpointing, tmp_path):
    folder = SAMPLES / "mxfp8_qwen3_moe" if kind == "packed" else saved(kind, num_hidden_layers=2)
    before, ids = {file: file.read_bytes() for file in folder.glob("*.*")}, tokens() % 64
    model, want = with_lora(offloaded(folder, tmp_path)), with_lora(load(folder))
    assert any(weight.is_meta for weight in model.parameters())
    if checkpointing:
        model.gradient_checkpointing_enable()
    assert_same(train_step(model, ids), train_step(want, ids))
    model.save_pretrained(tmp_path / "adapter")
    again = offloaded(tmp_path / "adapter", tmp_path)
    assert_near(logits(again, ids), logits(want, ids), 1e-4)
    assert_equal(logits(load(tmp_path / "adapter", max_resident="1GB"), ids), logits(want, ids))
    assert before == {file: file.read_bytes() for file in folder.glob("*.*")}


def train_under_ddp(folder):
    torch.distributed.init_process_group("gloo")
    got, want = (
        train_step(torch.nn.parallel.DistributedDataParallel(with_lora(load(folder, max_resident=budget))))
        for budget in ("150KB", None)
    )
    assert_equal(got, want)
    torch.distributed.destroy_process_group()


def test_ddp_sends_no_expert():
    ranks.run(2, train_under_ddp, saved(num_hidden_layers=2))
