"""Finds a model's config and class from what a user typed."""

import contextlib
import copy
import math
import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from hmc_hf import _file_checks, _machine
from hmc_hf._errors import CheckpointError, reading_file
from hmc_hf._quantized.files import Entry, Source, read_json
from hmc_patches.compat.transformers import ATTENTION, EXPERTS_IMPLEMENTATION, has_model_for

HCCL_TIMEOUT = timedelta(hours=2)  # ranks load a large model unevenly
#: What a config may ask for beyond what its files hold.
MAX_TENSORS, _SPARE_VALUES = 1 << 14, 1 << 26
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")


def join_npus() -> None:
    """Starts the launcher's processes on HCCL. transformers' own set-up knows no NPU, and would raise."""
    on_npu = getattr(_machine.accelerator(), "type", None) == "npu"
    if on_npu and "LOCAL_RANK" in os.environ and not dist.is_initialized():
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("hccl", timeout=HCCL_TIMEOUT)


def is_adapter(source: Source) -> bool:
    """One of PEFT's, without a model beside it."""
    if Path(source.name).is_file() or source.find("config.json"):
        return False
    return source.find("adapter_config.json") is not None


def read_tokenizer(name: str) -> "transformers.PreTrainedTokenizerBase":
    source = Source(name, {})
    _file_checks.check_config(source)  # transformers reads that too
    found = ", ".join(Path(path).name for path in _file_checks.check_tokenizer(source))
    with reading_file(name, f"has no usable tokenizer{f' in {found}' * bool(found)}", "save one into it"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("it has no vocabulary")
        tokenizer("a")  # some settings are first read here
    return tokenizer


def load_config(name: str | os.PathLike[str], **options: Any) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The config with the options that are its fields, and the other options."""
    path = _file_checks.check_config(Source(name, options))
    # Without a file, transformers says whether the folder, the repository or the network is missing.
    with reading_file(path, "is not a usable config", "correct it") if path else contextlib.nullcontext():
        if path and not options.get("trust_remote_code") and read_json(path).get("model_type") == "kimi_k2":
            # It is DeepSeek-V3 under another name.
            fields, unused = PreTrainedConfig.get_config_dict(name, **options)
            fields["model_type"] = transformers.DeepseekV3Config.model_type
            config, unused = transformers.DeepseekV3Config.from_dict(
                fields, return_unused_kwargs=True, **unused
            )
            config.name_or_path = os.fspath(name)
        else:
            config, unused = transformers.AutoConfig.from_pretrained(
                name, return_unused_kwargs=True, **options
            )
        if not isinstance(config.dtype, torch.dtype | dict | None):
            raise ValueError("its dtype is none of torch's")
    return config, unused


def read_config(name: str) -> PreTrainedConfig:
    """The config of a hub name, a folder or a JSON file. Code that comes with a model is never run."""
    return load_config(name, trust_remote_code=False)[0]


def auto_class(config: PreTrainedConfig) -> Any:
    """The class that builds this config's model, with its language head if it has one."""
    for auto in (getattr(transformers, name) for name in _AUTO_CLASSES):
        if has_model_for(auto, config):
            return auto
    raise ValueError(f"transformers {transformers.__version__} has no model for {config.model_type!r}")


def named_class(config: PreTrainedConfig) -> Any:
    """The class that saved this config, if transformers has it.

    It may have towers or a head that others lack.
    """
    found = getattr(transformers, (config.architectures or ["-"])[0], None)
    return found if getattr(found, "config_class", None) is type(config) else None


def config_file(config: PreTrainedConfig) -> str:
    """For a message."""
    name = config.name_or_path
    return name if Path(name).is_file() else f"the config.json of {name}" if name else "the config"


class _TensorLimit(TorchFunctionMode):
    """Stops a model with too many modules early. Even on the meta device each takes time and memory."""

    def __init__(self, limit: int) -> None:
        self.limit, self.count = limit, 0

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func in (torch.empty, torch.zeros, torch.ones)
        if self.count > self.limit:
            raise ValueError(f"it passes the limit of {self.limit:,} tensors")
        return func(*args, **(kwargs or {}))


def meta_model(config: PreTrainedConfig, tensors: int = 0, loader: Any = None) -> PreTrainedModel:
    """The stock model without weights, by default of the class that `from_pretrained` would build.

    `tensors` is how many its files hold.
    """
    with reading_file(config_file(config), "describes no model that can be built", "correct it"):
        loader, config = loader or named_class(config) or auto_class(config), copy.deepcopy(config)
        for name in (ATTENTION, EXPERTS_IMPLEMENTATION):
            setattr(config, name, None)  # another may not be installed
        with torch.device("meta"), _TensorLimit(MAX_TENSORS + 2 * tensors):
            if hasattr(loader, "from_config"):
                return loader.from_config(config, dtype=torch.float32, trust_remote_code=False)
            return loader(config)


def check_size(model: PreTrainedModel, entries: Mapping[str, Entry]) -> None:
    """transformers would allocate and fill all that the files lack before it said so."""
    sizes = {name: tensor.numel() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    # A byte may hold two values, and a word sixteen.
    held = sum(math.prod(entry.shape) * (8 if entry.dtype == "I32" else 1) for entry in entries.values())
    if (needed := sum(sizes.values())) > 2 * held + _SPARE_VALUES:
        largest = max(sizes, key=sizes.__getitem__)
        raise CheckpointError(
            f"{config_file(model.config)} describes {needed:,} values, {sizes[largest]:,} of them in "
            f"{largest}, but the weights have {held:,}: restore the config and the weights that go together"
        )


def running(name: str) -> contextlib.AbstractContextManager[None]:
    """For a command's first call of a model. transformers checks many settings only by using them."""
    way_out = "check its config.json, generation_config.json and tokenizer, and any adapter_config.json"
    return reading_file(name, "does not run", way_out)
