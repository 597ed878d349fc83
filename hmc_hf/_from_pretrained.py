"""`from_pretrained`."""

import copy
import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from hmc_hf import _file_checks
from hmc_hf._errors import CheckpointError, reading_file
from hmc_hf._loading import (
    adapter_base,
    auto_class,
    check_adapted,
    check_size,
    join_npus,
    load_config,
    meta_model,
    named_class,
)
from hmc_hf._patch import patch_model
from hmc_hf._quantized import carried, formats, reading
from hmc_hf._quantized.files import WEIGHTS, Entry, Source, is_pickled, read_headers
from hmc_hf._quantized.model_class import quantized_class
from hmc_hf._quantized.quantizer import Request
from hmc_patches.compat.transformers import require_quantizing

_PATCH_OPTIONS = tuple(inspect.signature(patch_model).parameters)[1:]
#: A config has fields of these names, but they are meant for the load.
_NOT_FOR_THE_CONFIG = ("dtype", "torch_dtype", "quantization_config", "trust_remote_code")


def _read_config(source: Source, options: dict[str, Any]) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The config with the options that are its fields, and the other options."""
    config = options.pop("config", None)
    if isinstance(config, transformers.PreTrainedConfig):
        return copy.deepcopy(config), options
    held = {name: options.pop(name) for name in _NOT_FOR_THE_CONFIG if name in options}
    trust = held.get("trust_remote_code", False)
    config, unused = load_config(config or source.name, trust_remote_code=trust, **options)
    unused.pop("name_or_path", None)
    return config, unused | held | source.options


def from_pretrained(path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Load a model from a folder or the hub, and patch it. Quantized weights stay packed.

    It takes the arguments of `patch_model`, and those of transformers' `from_pretrained`, such as `dtype`,
    `device_map`, `max_memory` and `offload_folder`. It raises `CheckpointError` rather than leave a weight
    unscaled or random. A PEFT adapter comes as a `PeftModel`, on the base model that it names, and
    with its own generation config if it has one.
    """
    patch_options = {name: kwargs.pop(name) for name in _PATCH_OPTIONS if name in kwargs}
    wants_info = kwargs.pop("output_loading_info", False)
    source = Source(path, kwargs)
    base = None if "config" in kwargs else adapter_base(source.name, kwargs)
    if base is not None:
        check_adapted(source, base)
        # These two say where the adapter is.
        kwargs = {name: value for name, value in kwargs.items() if name not in ("revision", "subfolder")}
        if kwargs.get("generation_config") is None:
            kwargs["generation_config"] = _file_checks.read_generation_config(source)
    model, info = load_unpatched(base or path, **kwargs)
    patch_model(model, **patch_options)
    if base is not None:
        model = with_adapter(model, source.name, **source.options)
    return (model, info) if wants_info else model


def with_adapter(model: PreTrainedModel, name: str, **options: Any) -> Any:
    import peft  # slow to import

    files = _file_checks.check_adapter(Source(name, options))
    with reading_file(files, "does not load on this model"), warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            return peft.PeftModel.from_pretrained(model, name, **options)
        except UserWarning as warning:
            raise CheckpointError(
                f"PEFT would leave weights of the adapter {files} untrained: is it of another model, or "
                f"incomplete? {str(warning)[:300]}"
            ) from None


def check_files(source: Source, config: PreTrainedConfig, options: Mapping[str, Any]) -> dict[str, Entry]:
    """Of all that transformers will read beside the config. Returns the headers of the weights."""
    if options.get("generation_config") is None:
        _file_checks.read_generation_config(source)
    if source.find("adapter_config.json"):
        _file_checks.check_adapter(source)
    paths = source.weights(config, options.get("variant"), options.get("use_safetensors"))
    trusted = options.get("weights_only") is False  # such a .bin may hold anything
    return read_headers(path for path in paths if not (trusted and is_pickled(path)))


def load_unpatched(path: str | os.PathLike[str], **kwargs: Any) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The model, and transformers' loading info."""
    source = Source(path, kwargs)
    generation_config = kwargs.pop("generation_config", None)
    config, options = _read_config(source, kwargs)
    options["generation_config"] = generation_config
    format = formats.detect(source, config)
    if format is not None and format.weights:
        config.transformers_weights = format.weights
    entries = check_files(source, config, options)
    is_remote = options.get("trust_remote_code") and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if is_remote:
        loader = transformers.AutoModelForCausalLM
    else:
        stock = meta_model(config, len(entries))
        loader = named_class(config) or auto_class(config)
        if entries and not options.get("ignore_mismatched_sizes"):
            check_size(stock, entries)
            reading.check_shapes(stock, entries, options.get("key_mapping"))
    if format is None:
        reading.check_plain(entries)
    elif not entries:
        raise CheckpointError(f"{source.name} is quantized, but has no {WEIGHTS} and no index of its shards")
    elif options.get("quantization_config") is not None or options.get("ignore_mismatched_sizes"):
        raise ValueError(
            f"{source.name} is already quantized: leave out quantization_config and ignore_mismatched_sizes"
        )
    else:
        require_quantizing()
        config.dtype = config.dtype or reading.usual_dtype(entries)
        if is_remote:
            with torch.device("meta"):
                stock = loader.from_config(copy.deepcopy(config), trust_remote_code=True)
        if type(stock.config) is not type(config):  # the class has no place for the towers
            config, dtype = config.get_text_config(decoder=True), config.dtype
            config.dtype, config.transformers_weights = dtype, format.weights
        config.quantization_config = Request(format, options.get("key_mapping")).to_dict()
        loader = quantized_class(type(stock))
    if options.get("distributed_config") is not None:
        join_npus()
    model, info = loader.from_pretrained(source.name, config=config, output_loading_info=True, **options)
    if missing := sorted(info["missing_keys"]):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise CheckpointError(
            f"{source.name} has no weights for {missing[0]}{more}, which would be left random: "
            "download or export the checkpoint again"
        )
    places = ("cache_dir", "revision", "subfolder")  # and no token, which a pickle of the model would keep
    vars(model)[carried.HUB_OPTIONS] = {name: kwargs[name] for name in places if name in kwargs}
    return model, info
