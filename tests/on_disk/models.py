"""Twins of one checkpoint: one in memory, and one whose experts stay on disk."""

import functools
import tempfile
from pathlib import Path

import peft
import torch

from hmc_hf._on_disk.model_class import on_disk
from tests import tiny_models
from tests.quantized_models import load

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
_folder = tempfile.TemporaryDirectory()


@functools.cache
def saved(model_type="qwen3_moe", **overrides):
    """Tests share it, so one that changes its files takes a copy."""
    folder = Path(tempfile.mkdtemp(dir=_folder.name))
    tiny_models.build(model_type, **overrides).save_pretrained(folder)
    return folder


def cache_of(model):
    return next(iter(on_disk(model).values())).place.cache


@functools.cache
def _slot_bytes(folder, dtype):
    return cache_of(load(folder, max_resident="1GB", dtype=dtype)).slot_bytes


def with_slots(folder, slots, dtype=torch.float32, **options):
    return load(folder, max_resident=slots * _slot_bytes(folder, dtype), dtype=dtype, **options)


def with_lora(model, stacks=STACKS, modules=("q_proj",)):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, target_modules=list(modules), target_parameters=stacks, init_lora_weights=False
    )
    return peft.get_peft_model(model, config).train()


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)
