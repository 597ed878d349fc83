"""`from_pretrained`."""

import copy
import inspect
import os
import warnings
from typing import Any

import transformers

from hmc_hf._loading import adapter_base, auto_class, join_npus, named_class
from hmc_hf._patch import patch_model
from hmc_hf._quantized import formats, reading
from hmc_hf._quantized.files import WEIGHTS, CheckpointError, Source, read_headers
from hmc_hf._quantized.quantizer import Request
from hmc_hf._versions import require

_PATCH_OPTIONS = tuple(inspect.signature(patch_model).parameters)[1:]
#: A config has fields of these names, but they are meant for the load.
_NOT_FOR_THE_CONFIG = ("dtype", "torch_dtype", "quantization_config", "trust_remote_code")


def _read_config(source: Source, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config with the options that are its fields, and the other options."""
    config = options.pop("config", None)
    if isinstance(config, transformers.PreTrainedConfig):
        return copy.deepcopy(config), options
    held = {name: options.pop(name) for name in _NOT_FOR_THE_CONFIG if name in options}
    config, unused = transformers.AutoConfig.from_pretrained(
        config or source.name,
        return_unused_kwargs=True,
        trust_remote_code=held.get("trust_remote_code", False),
        **options,
    )
    unused.pop("name_or_path", None)
    return config, unused | held | source.options


def _loader(config: Any, options: dict[str, Any]) -> Any:
    if options.get("trust_remote_code") and "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return transformers.AutoModelForCausalLM
    return named_class(config) or auto_class(config)


def from_pretrained(path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Load a model from a folder or the hub, and patch it. Quantized weights stay packed.

    It takes the arguments of `patch_model`, and those of transformers' `from_pretrained`, such as `dtype`,
    `device_map`, `max_memory` and `offload_folder`. It raises `CheckpointError` rather than leave a weight
    unscaled or random. A PEFT adapter comes as a `PeftModel`, on the base model that it names.
    """
    patch_options = {name: kwargs.pop(name) for name in _PATCH_OPTIONS if name in kwargs}
    wants_info = kwargs.pop("output_loading_info", False)
    source = Source(path, kwargs)
    base = None if "config" in kwargs else adapter_base(source.name, kwargs)
    if base is not None:
        require(f"the adapter {source.name}", "peft")
        # These two say where the adapter is.
        kwargs = {name: value for name, value in kwargs.items() if name not in ("revision", "subfolder")}
    model, info = load_unpatched(base or path, **kwargs)
    patch_model(model, **patch_options)
    if base is not None:
        model = with_adapter(model, source.name, **source.options)
    return (model, info) if wants_info else model


def with_adapter(model: Any, name: str, **options: Any) -> Any:
    import peft  # slow to import

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            return peft.PeftModel.from_pretrained(model, name, **options)
        except UserWarning as warning:
            raise CheckpointError(
                f"PEFT would leave weights of the adapter {name} untrained: is it of another model, or "
                f"incomplete? {str(warning)[:300]}"
            ) from None


def load_unpatched(path: str | os.PathLike[str], **kwargs: Any) -> tuple[Any, Any]:
    """The model, and transformers' loading info."""
    source = Source(path, kwargs)
    config, options = _read_config(source, kwargs)
    format = formats.detect(source, config)
    if format is not None and format.weights:
        config.transformers_weights = format.weights
    usual = WEIGHTS.replace(".", f".{options['variant']}.") if options.get("variant") else WEIGHTS
    weights = getattr(config, "transformers_weights", None) or usual
    entries = read_headers(source.shards(weights))
    if format is None:
        reading.check_plain(entries)
    elif not entries:
        raise CheckpointError(f"{source.name} is quantized, but has no {weights} and no index of its shards")
    elif options.get("quantization_config") is not None or options.get("ignore_mismatched_sizes"):
        raise ValueError(
            f"{source.name} is already quantized: leave out quantization_config and ignore_mismatched_sizes"
        )
    else:
        config.quantization_config = Request(format, options.get("key_mapping")).to_dict()
        config.dtype = config.dtype or reading.usual_dtype(entries)
    if options.get("distributed_config") is not None:
        join_npus()
    model, info = _loader(config, options).from_pretrained(
        source.name, config=config, output_loading_info=True, **options
    )
    if missing := sorted(info["missing_keys"]):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise CheckpointError(
            f"{source.name} has no weights for {missing[0]}{more}, which would be left random: "
            "download or export the checkpoint again"
        )
    return model, info
