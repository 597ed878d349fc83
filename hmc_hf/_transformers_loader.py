"""Has transformers' `from_pretrained` hand us the checkpoints that we wrote and that it cannot open.

Under `hmc-hf run` it also hands us other quantized MoE models, and we patch every MoE model that it loads.
"""

import functools
import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from hmc_cli.launch import VARIABLE
from hmc_hf._errors import CheckpointError
from hmc_hf._from_pretrained import is_loading, load_base
from hmc_hf._loading import is_adapter, load_config, meta_model
from hmc_hf._named import Named, resolve
from hmc_hf._patch import patch_model
from hmc_hf._quantized import formats
from hmc_hf._quantized.files import Source
from hmc_hf._report import patch_report
from hmc_patches.compat.transformers import ADAPTER_PATH, EXPERTS_IMPLEMENTATION
from hmc_patches.core.state import Probed
from hmc_patches.modules import experts
from hmc_patches.modules.expert_calls import IMPLEMENTATION

#: With any of these, the caller has said how to read the weights.
_FOR_STOCK = ("state_dict", "gguf_file", "quantization_config")


class _Settings(QuantizationConfigMixin):
    """A checkpoint's own. lm_eval, for one, turns them into an object and passes that to the loader."""

    def __init__(self, **settings: object) -> None:
        for name, value in settings.items():
            setattr(self, name, value)


def read_settings(stock: Callable[..., Any], cls: type, quantization_config_dict: dict[str, Any]) -> Any:
    """In place of `AutoQuantizationConfig.from_dict`, which may ask for a library that we do not need."""
    settings = quantization_config_dict
    may_be_ours = formats.needs_us(settings) or (VARIABLE in os.environ and formats.is_known(settings))
    return _Settings(**settings) if may_be_ours and not is_loading.get() else stock(cls, settings)


def _is_moe(model: nn.Module) -> bool:
    return any(map(experts.recognises, model.modules()))


def _say(text: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"hmc-hf run: {text}", file=sys.stderr, flush=True)


def _find(name: str, kwargs: dict[str, Any]) -> tuple[Named, PreTrainedConfig]:
    """An auto class has already read the config, and put an adapter's base in its place."""
    adapter, config = (kwargs.get("adapter_kwargs") or {}).get(ADAPTER_PATH), kwargs.get("config")
    if adapter is not None and is_adapter(Source(adapter, kwargs["adapter_kwargs"])):
        named = resolve(adapter, name, kwargs["adapter_kwargs"])
    else:
        named = Named(name) if isinstance(config, PreTrainedConfig) else resolve(name, None, kwargs)
    if not isinstance(config, PreTrainedConfig):
        config = load_config(
            config or named.weights, trust_remote_code=False, **Source(name, kwargs).options
        )[0]
    return named, config


def _ours(cls: type[PreTrainedModel], name: str, kwargs: dict[str, Any], run: dict[str, Any]) -> Named | None:
    """None for a load that is transformers'."""
    try:
        config = kwargs.get("config")
        if (
            not run
            and isinstance(config, PreTrainedConfig)
            and not formats.needs_us(getattr(config, "quantization_config", None))
        ):
            return None
        named, config = _find(name, kwargs)
    except Exception as error:  # transformers has its own words for what is wrong, or its own way
        if run and isinstance(error, CheckpointError):
            _say(f"transformers loads {name}, since {error}")
        return None
    if formats.needs_us(getattr(config, "quantization_config", None)):
        return named
    if not run:
        return None
    try:
        format = formats.detect(Source(named.weights, kwargs), config)
    except CheckpointError as error:
        _say(f"transformers loads {name}, since {error}")
        return None
    is_wanted = format is not None or run["max_resident"] is not None
    return named if named.format or (is_wanted and _is_moe(meta_model(config, loader=cls))) else None


def _patch(model: PreTrainedModel, name: object, run: dict[str, Any]) -> None:
    if not _is_moe(model):
        _say(f"{name} has no experts, and is not patched.")
        return
    patch_model(model, **{option: value for option, value in run.items() if option != "max_resident"})
    rows = patch_report(model).rows
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(r.kind for r in rows if r.patched).items())
    where = " and ".join(sorted({row.backend for row in rows if row.backend}))
    _say(f"patched {sum(row.patched for row in rows)} of {len(rows)} modules of {name} for {where}: {kinds}.")


def load(
    stock: Callable[..., Any],
    cls: type[PreTrainedModel],
    pretrained_model_name_or_path: Any,
    *args: object,
    **kwargs: Any,
) -> Any:
    name, run = pretrained_model_name_or_path, json.loads(os.environ.get(VARIABLE, "{}"))
    if is_loading.get():
        return stock(cls, name, *args, **kwargs)
    own = (
        kwargs.pop("quantization_config")
        if isinstance(kwargs.get("quantization_config"), _Settings)
        else None
    )
    is_plain = name is not None and not args and all(kwargs.get(key) is None for key in _FOR_STOCK)
    named = _ours(cls, os.fspath(name), kwargs, run) if is_plain else None
    if named is None:
        token = is_loading.set(True)  # the start-up file of `hmc-hf run` may have wrapped it too
        try:
            if own is not None:
                kwargs["quantization_config"] = AutoQuantizationConfig.from_dict(own.to_dict())
            result = stock(cls, name, *args, **kwargs)
        finally:
            is_loading.reset(token)
        model, probed = result[0] if isinstance(result, tuple) else result, Probed()
        if run:
            _patch(model, name or cls.__name__, run)
        elif getattr(model.config, EXPERTS_IMPLEMENTATION, None) == IMPLEMENTATION:
            for module in model.modules():  # now, before an adapter hides their weights
                experts.select(module, probed)
        return result
    wants_info, adapter_name = kwargs.pop("output_loading_info", False), kwargs.get("adapter_name", "default")
    if named.adapter:
        kwargs.pop("adapter_kwargs", None)
    model, info = load_base(named, run.get("max_resident"), model_class=cls, **kwargs)
    if run:
        _patch(model, named.own.name, run)
    if named.adapter:
        model.load_adapter(named.adapter.name, adapter_name, adapter_kwargs=named.adapter.options)
    return (model, info) if wants_info else model


def _wrap(owner: type, name: str, ours: Callable[..., Any]) -> None:
    stock = vars(owner)[name].__func__

    @functools.wraps(stock)
    def method(cls: type, *args: object, **kwargs: object) -> Any:
        return ours(stock, cls, *args, **kwargs)

    setattr(owner, name, classmethod(method))


# transformers has no hook before it picks a quantizer, and the formats' names are its own.
_wrap(PreTrainedModel, "from_pretrained", load)
_wrap(AutoQuantizationConfig, "from_dict", read_settings)
