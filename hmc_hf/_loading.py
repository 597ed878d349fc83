"""Finds a model's config and class from what a user typed."""

import copy
import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from hmc_hf import _machine
from hmc_hf._quantized.files import CheckpointError, Source

HCCL_TIMEOUT = timedelta(hours=2)  # ranks load a large model unevenly
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")


def join_npus() -> None:
    """Starts the launcher's processes on HCCL. transformers' own set-up knows no NPU, and would raise."""
    on_npu = getattr(_machine.accelerator(), "type", None) == "npu"
    if on_npu and "LOCAL_RANK" in os.environ and not dist.is_initialized():
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("hccl", timeout=HCCL_TIMEOUT)


def adapter_base(name: str, options: Mapping[str, Any] | None = None) -> str | None:
    """The model that a PEFT adapter belongs to, or None if this is no adapter."""
    if Path(name).is_file():
        return None
    source = Source(name, options or {})
    if source.find("config.json") or not (adapter := source.read_json("adapter_config.json")):
        return None
    if not adapter.get("base_model_name_or_path"):
        raise CheckpointError(f"{name} is an adapter that names no base model: load it with PEFT")
    return adapter["base_model_name_or_path"]


def read_tokenizer(name: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError(f"{name} has no usable tokenizer: save one into it")
    return tokenizer


def read_config(name: str) -> Any:
    """The config of a hub name, a folder or a JSON file. Code that comes with a model is never run."""
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        raise
    except Exception as error:  # transformers lets a malformed file fail with any type
        raise ValueError(f"what {name} holds is not a model config: {error}") from error


def auto_class(config: Any) -> Any:
    """The class that builds this config's model, with its language head if it has one."""
    for auto in (getattr(transformers, name) for name in _AUTO_CLASSES):
        if type(config) in auto._model_mapping:
            return auto
    raise ValueError(f"transformers {transformers.__version__} has no model for {config.model_type!r}")


def named_class(config: Any) -> Any:
    """The class that saved this config, if transformers has it.

    It may have towers or a head that others lack.
    """
    found = getattr(transformers, (config.architectures or ["-"])[0], None)
    return found if getattr(found, "config_class", None) is type(config) else None


def meta_model(config: Any) -> Any:
    """The stock model that `from_pretrained` would build, without weights."""
    with torch.device("meta"):
        return (named_class(config) or auto_class(config).from_config)(copy.deepcopy(config))
