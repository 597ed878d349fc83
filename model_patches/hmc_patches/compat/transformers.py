"""Private names of transformers."""

import contextlib
import copy
import functools
import importlib
import inspect
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils
from transformers.core_model_loading import WeightRenaming, WeightTransform, revert_weight_conversion
from transformers.integrations import hub_kernels
from transformers.utils import hub

from hmc_kernels._interface import VersionError
from hmc_patches import compat
from hmc_patches.compat.torch import MODULES

#: Of a config: what it selects.
ATTENTION, EXPERTS_IMPLEMENTATION = "_attn_implementation", "_experts_implementation"
#: Of experts: their activation, and whether they are cut across ranks.
APPLY_GATE, IS_EXPERT_PARALLEL = "_apply_gate", "_is_expert_parallel"
#: Of a model: how its keys map to its files', its plan for expert parallelism, and whether it has adapters.
CONVERSIONS, EP_PLAN, HAS_ADAPTERS = "_weight_conversions", "_ep_plan", "_hf_peft_config_loaded"
#: Marks that keep a module, and the model of a config, from being initialized.
IS_INITIALIZED, IS_QUANTIZED = "_is_hf_initialized", "_is_quantized"
_IN_FLOAT32 = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
_IGNORED = "_keys_to_ignore_on_load_unexpected"
#: The methods of `HfQuantizer` that ours overrides. If one were renamed, ours would never be called.
OVERRIDDEN = ("_process_model_before_weight_loading", "_process_model_after_weight_loading", "_dequantize")
#: The static method of a model that reads its files, unless it is given a state dict.
LOAD_WEIGHTS = "_load_pretrained_model"
#: In `adapter_kwargs`: the adapter that an auto class has found.
ADAPTER_PATH = "_adapter_model_path"
#: Of a model: the keys that `save_pretrained` leaves out.
NOT_SAVED = "_keys_to_ignore_on_save"
PATCHING = (
    *MODULES,
    *(
        f"transformers:PreTrainedConfig().{name}{end}"
        for name in (ATTENTION, EXPERTS_IMPLEMENTATION)
        for end in ("", "_internal")
    ),
    *(f"transformers:PreTrainedModel.{name}" for name in _IN_FLOAT32),
)
LOADING = ("transformers:AutoModel._model_mapping",)
QUANTIZING = (
    *PATCHING,
    *(f"transformers.quantizers:HfQuantizer.{name}" for name in OVERRIDDEN),
    *(
        f"transformers:PreTrainedModel.{name}"
        for name in (EP_PLAN, HAS_ADAPTERS, _IGNORED, LOAD_WEIGHTS, NOT_SAVED)
    ),
    *(
        f"transformers.core_model_loading:WeightTransform._original_{end}_patterns"
        for end in ("source", "target")
    ),
)
WINDOWS = ("transformers.masking_utils:_preprocess_mask_arguments",)


def require_quantizing() -> None:
    compat.require("a quantized model", QUANTIZING)
    model = SimpleNamespace(config=None, get_parameter=None)
    if "stored" not in as_saved(model, [WeightRenaming("stored", "held")], {"held": torch.empty(0)}):
        raise VersionError(f"a quantized model {compat.lacking('transformers', CONVERSIONS)}")


def as_saved(
    model: PreTrainedModel, transforms: list[WeightTransform], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    shell = SimpleNamespace(
        _weight_conversions=transforms, config=model.config, get_parameter=model.get_parameter
    )
    return revert_weight_conversion(shell, tensors)


def patterns_of(transform: WeightTransform) -> tuple[list[str], list[str]]:
    """Of its sources and its targets, as it was given them."""
    return transform._original_source_patterns.copy(), transform._original_target_patterns.copy()


def selecting(config: PreTrainedConfig, name: str, implementation: str) -> PreTrainedConfig:
    """A copy, because models may share a config. The usual setter would reach its sub-configs too."""
    config = copy.copy(config)
    setattr(config, f"{name}_internal", implementation)
    return config


def kept_in_float32(model: nn.Module, strictly: bool = False) -> list[str]:
    """Beside float16, or `strictly` beside bfloat16 too."""
    return [pattern for name in _IN_FLOAT32[strictly:] for pattern in getattr(model, name, None) or ()]


def ignored_on_load(model: PreTrainedModel) -> list[str]:
    return list(getattr(model, _IGNORED) or ())


def has_model_for(auto_class: type[PreTrainedModel], config: PreTrainedConfig) -> bool:
    compat.require("loading", LOADING)
    return type(config) in auto_class._model_mapping


def none_if_absent() -> dict[str, bool]:
    """The options with which `cached_file` gives None for a file that it cannot get."""
    names = ("_raise_exceptions_for_missing_entries", "_raise_exceptions_for_connection_errors")
    if gone := set(names) - inspect.signature(hub.cached_files).parameters.keys():
        raise VersionError(f"loading {compat.lacking('transformers', min(gone))}")
    return dict.fromkeys(names, False)


def mask_arguments(
    config: PreTrainedConfig, **call: object
) -> tuple[bool, Tensor | None, Tensor | None, int, int, int, int]:
    """Whether the mask is custom, real tokens, examples, and the counts and offsets of queries and keys."""
    return masking_utils._preprocess_mask_arguments(config, **call)


CACHE_NAMES = ("cache", "past_key_values")


def cache_in(output: Any) -> tuple[str, Any]:
    """The argument and the value of the cache in a model's output. 5.27 has renamed it."""
    fields = dict(output.items())
    return next(((name, fields[name]) for name in CACHE_NAMES if name in fields), ("cache", None))


def is_capture_hook(hook: object) -> bool:
    """It stays on a module once `output_hidden_states` or the like was asked for, and is idle otherwise."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def implementation_of(module: nn.Module) -> Any:
    """transformers' `EPImplementation` for these experts, which it keeps only in their forward's closure."""
    forward = vars(module).get("forward")
    if not inspect.isfunction(forward) or forward.__closure__ is None:
        return None
    # Not inspect.getclosurevars, which also resolves every global: each call of an adapter asks this.
    cell = dict(zip(forward.__code__.co_freevars, forward.__closure__, strict=True)).get("implementation")
    return None if cell is None else cell.cell_contents


@functools.cache
def has_kernel_package(package: str, device_type: str) -> bool:
    """Whether transformers takes its kernels for this device from that package, such as `fla`."""
    if device_type not in getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}).get(package, ("cuda",)):
        return False
    try:
        importlib.import_module(package)
    except Exception:  # after which transformers does without it too
        return False
    return True


@contextlib.contextmanager
def without_fallback_notices() -> Iterator[None]:
    """transformers says once that such a package is missing, which is not true of a probe's user."""
    before, hub_kernels.logger = hub_kernels.logger, SimpleNamespace(warning_once=lambda *_: None)
    try:
        yield
    finally:
        hub_kernels.logger = before
