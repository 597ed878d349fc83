"""`from_pretrained`."""

import copy
import inspect
import os
import warnings
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from hmc_cli.options import parse_size
from hmc_hf import _file_checks
from hmc_hf._device_maps import beside_experts_on_disk, without_overlaps
from hmc_hf._errors import CheckpointError, reading_file
from hmc_hf._loading import (
    auto_class,
    check_size,
    join_npus,
    load_config,
    meta_model,
    named_class,
)
from hmc_hf._named import Named, resolve
from hmc_hf._on_disk.model_class import on_disk_class
from hmc_hf._patch import patch_model
from hmc_hf._quantize import quantize_model
from hmc_hf._quantized import carried, formats, reading
from hmc_hf._quantized.files import WEIGHTS, Entry, Source, is_pickled, read_headers
from hmc_hf._quantized.model_class import quantized_class
from hmc_hf._quantized.quantizer import Request
from hmc_hf._routing import biases
from hmc_patches.compat.transformers import require_quantizing

_PATCH_OPTIONS = tuple(inspect.signature(patch_model).parameters)[1:]
#: A config has fields of these names, but they are meant for the load.
_NOT_FOR_THE_CONFIG = ("dtype", "torch_dtype", "quantization_config", "trust_remote_code")
#: While we call transformers' loader, which must not hand the call back to us.
is_loading = ContextVar("is_loading", default=False)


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
    path: str | os.PathLike[str],
    *,
    max_resident: int | str | None = None,
    base: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Any:
    """Load a model from a folder or the hub, and patch it. Quantized weights stay packed.

    It takes the arguments of `patch_model`, and those of transformers' `from_pretrained`, such as `dtype`,
    `device_map`, `max_memory` and `offload_folder`. It raises `CheckpointError` rather than leave a weight
    unscaled or random. A PEFT adapter comes as a `PeftModel`, on the base model that it names, and
    with its own generation config if it has one. If `hmc-hf finetune` quantized that base, so does this.

    Args:
        max_resident: Leave the experts frozen in the checkpoint's files, and hold at most this much of them:
            a size such as "4GB", a count of bytes, or "auto" for what the machine can spare.
        base: For an adapter, the base model in place of the one that it names.
    """
    patch_options = {name: kwargs.pop(name) for name in _PATCH_OPTIONS if name in kwargs}
    wants_info = kwargs.pop("output_loading_info", False)
    named = Named(os.fspath(path)) if "config" in kwargs and base is None else resolve(path, base, kwargs)
    model, info = load_base(named, max_resident, **kwargs)
    patch_model(model, **patch_options)
    if named.adapter:
        model = with_adapter(model, named.adapter.name, **named.adapter.options)
    return (model, info) if wants_info else model


def load_base(
    named: Named, max_resident: int | str | None = None, **kwargs: Any
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The model in its format, ready to be patched and to get its adapter, and transformers' loading info."""
    if named.adapter:
        # These two say where the adapter is.
        kwargs = {name: value for name, value in kwargs.items() if name not in ("revision", "subfolder")}
        if kwargs.get("generation_config") is None:
            kwargs["generation_config"] = _file_checks.read_generation_config(named.adapter)
    if named.format and named.adapter:
        source = Source(named.weights, kwargs)
        if formats.detect(source, load_config(source.name, trust_remote_code=False, **source.options)[0]):
            named = named._replace(format=None)
        elif max_resident is not None:
            raise ValueError(
                f"{named.own.name} runs on its base in {named.format}, but max_resident runs experts as "
                f"they are stored: run hmc-hf quantize {named.weights} DST --format {named.format}, and give "
                "DST as the base"
            )
    if not named.format:
        return load_unpatched(named.weights, max_resident, **kwargs)
    asked = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None) or "auto"
    # Integers' scales have the weights' dtype, so a wider one comes after them.
    widens = named.adapter is not None and asked in ("float32", torch.float32)
    dtype = (named.dtype or "auto") if widens or asked == "auto" else asked
    model, info = load_unpatched(named.weights, max_resident, dtype=dtype, **kwargs)
    quantize_model(model, format=named.format)
    return model.to(torch.float32) if widens else model, info


def with_adapter(model: PreTrainedModel, name: str, **options: Any) -> Any:
    import peft  # slow to import

    files, keys = _file_checks.check_adapter(Source(name, options))
    if balanced := biases.has_biases(keys):
        biases.widen(model)
    with reading_file(files, "does not load on this model"), warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        # Seeing this, PEFT would place the model anew, and write the adapter into its files.
        placement = {key: vars(model).pop(key) for key in ("hf_device_map",) if key in vars(model)}
        try:
            adapted = peft.PeftModel.from_pretrained(model, name, **options)
        except UserWarning as warning:
            raise CheckpointError(
                f"PEFT would leave weights of the adapter {files} untrained: is it of another model, or "
                f"incomplete? {str(warning)[:300]}"
            ) from None
        finally:
            vars(model).update(placement)
    if balanced:
        biases.save_with_adapters(adapted)
    return adapted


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
    path: str | os.PathLike[str],
    max_resident: int | str | None = None,
    model_class: type[PreTrainedModel] | None = None,
    **kwargs: Any,
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The model, and transformers' loading info. A `model_class` may have a head that the files lack."""
    source = Source(path, kwargs)
    if max_resident is not None:
        most_bytes, kwargs["device_map"] = parse_size(max_resident), beside_experts_on_disk(kwargs)
        require_quantizing()
    generation_config = kwargs.pop("generation_config", None)
    config, options = _read_config(source, kwargs)
    options["generation_config"] = generation_config
    format = formats.detect(source, config)
    if format is not None and format.weights:
        config.transformers_weights = format.weights
    entries = check_files(source, config, options)
    is_remote = options.get("trust_remote_code") and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_remote = is_remote and model_class is None
    if is_remote:
        loader = transformers.AutoModelForCausalLM
    else:
        stock = meta_model(config, len(entries), model_class)
        loader = model_class or named_class(config) or auto_class(config)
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
    token = is_loading.set(True)
    try:
        model, info = loader.from_pretrained(source.name, config=config, output_loading_info=True, **options)
    finally:
        is_loading.reset(token)
    missing = sorted(info["missing_keys"])
    if model_class is not None and model.base_model is not model and not model.can_generate():
        missing = [key for key in missing if key.startswith(f"{model.base_model_prefix}.")]
    if missing:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise CheckpointError(
            f"{source.name} has no weights for {missing[0]}{more}, which would be left random: "
            "download or export the checkpoint again"
        )
    places = ("cache_dir", "revision", "subfolder")  # and no token, which a pickle of the model would keep
    vars(model)[carried.HUB_OPTIONS] = {name: kwargs[name] for name in places if name in kwargs}
    return model, info
