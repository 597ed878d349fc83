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
from hmc_hf._device_maps import beside_experts_on_disk, without_overlaps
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
from hmc_hf._on_disk import budget
from hmc_hf._on_disk.model_class import on_disk_class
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


def from_pretrained(
    path: str | os.PathLike[str], *, max_resident: int | str | None = None, **kwargs: Any
) -> Any:
    """Load a model from a folder or the hub, and patch it. Quantized weights stay packed.

    It takes the arguments of `patch_model`, and those of transformers' `from_pretrained`, such as `dtype`,
    `device_map`, `max_memory` and `offload_folder`. It raises `CheckpointError` rather than leave a weight
    unscaled or random. A PEFT adapter comes as a `PeftModel`, on the base model that it names, and
    with its own generation config if it has one.

    Args:
        max_resident: Leave the experts frozen in the checkpoint's files, and hold at most this much of them:
            a size such as "4GB", a count of bytes, or "auto" for what the machine can spare.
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
    model, info = load_unpatched(base or path, max_resident, **kwargs)
    patch_model(model, **patch_options)
    if base is not None:
        model = with_adapter(model, source.name, **source.options)
    return (model, info) if wants_info else model


def with_adapter(model: PreTrainedModel, name: str, **options: Any) -> Any:
    import peft  # slow to import

    files = _file_checks.check_adapter(Source(name, options))
    with reading_file(files, "does not load on this model"), warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        # Seeing this, PEFT would place the model anew, and write the adapter into its files.
        placement = {key: vars(model).pop(key) for key in ("hf_device_map",) if key in vars(model)}
        try:
            return peft.PeftModel.from_pretrained(model, name, **options)
        except UserWarning as warning:
            raise CheckpointError(
                f"PEFT would leave weights of the adapter {files} untrained: is it of another model, or "
                f"incomplete? {str(warning)[:300]}"
            ) from None
        finally:
            vars(model).update(placement)


def check_files(source: Source, config: PreTrainedConfig, options: Mapping[str, Any]) -> dict[str, Entry]:
    """Of all that transformers will read beside the config. Returns the headers of the weights."""
    if options.get("generation_config") is None:
        _file_checks.read_generation_config(source)
    if source.find("adapter_config.json"):
        _file_checks.check_adapter(source)
    paths = source.weights(config, options.get("variant"), options.get("use_safetensors"))
    trusted = options.get("weights_only") is False  # such a .bin may hold anything
    return read_headers(path for path in paths if not (trusted and is_pickled(path)))


def load_unpatched(
    path: str | os.PathLike[str], max_resident: int | str | None = None, **kwargs: Any
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The model, and transformers' loading info."""
    source = Source(path, kwargs)
    if max_resident is not None:
        most_bytes, kwargs["device_map"] = budget.parse(max_resident), beside_experts_on_disk(kwargs)
        require_quantizing()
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
    if is_remote and (format is not None or max_resident is not None):
        with torch.device("meta"):
            stock = loader.from_config(copy.deepcopy(config), trust_remote_code=True)
    if format is None:
        reading.check_plain(entries)
        if max_resident is not None and options.get("quantization_config") is not None:
            raise ValueError(
                "max_resident runs the experts as they are stored: leave out quantization_config"
            )
    elif not entries:
        raise CheckpointError(f"{source.name} is quantized, but has no {WEIGHTS} and no index of its shards")
    elif options.get("quantization_config") is not None or options.get("ignore_mismatched_sizes"):
        raise ValueError(
            f"{source.name} is already quantized: leave out quantization_config and ignore_mismatched_sizes"
        )
    else:
        require_quantizing()
        config.dtype = config.dtype or reading.usual_dtype(entries)
    if format is not None or max_resident is not None:
        loader = type(stock) if max_resident is None else on_disk_class(type(stock), most_bytes)
        if type(stock.config) is not type(config):  # the class has no place for the towers
            config, dtype = config.get_text_config(decoder=True), config.dtype
            config.dtype, config.transformers_weights = dtype, format and format.weights
    if format is not None:
        config.quantization_config = Request(format, options.get("key_mapping")).to_dict()
        loader = quantized_class(loader)
    if isinstance(options.get("device_map"), dict) and not is_remote:
        options["device_map"] = without_overlaps(stock, options["device_map"])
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
