"""Private names of PEFT, which is imported only once a model has an adapter."""

import copy
from typing import TYPE_CHECKING

from torch import Tensor, nn

from hmc_kernels._interface import VersionError
from hmc_patches import compat

if TYPE_CHECKING:
    from peft import PeftConfig
    from peft.tuners.lora.layer import ParamWrapper
    from peft.tuners.tuners_utils import BaseTuner

#: A tuner calls these before it adds its first adapter, and before it merges any.
BEFORE_INJECTION, BEFORE_MERGE = "_pre_injection_hook", "_check_merge_allowed"
_METHODS = (BEFORE_INJECTION, BEFORE_MERGE, "_prepare_adapter_config", "_check_target_module_exists")
TUNERS = (
    *(f"peft.tuners.tuners_utils:BaseTuner.{name}" for name in _METHODS),
    "peft.tuners.tuners_utils:_maybe_include_all_linear_layers",
)
WRAPPERS = ("peft.tuners.lora.layer:ParamWrapper._check_forward_args",)


def check_forward_args(wrapper: "ParamWrapper", x: Tensor, *args: object, **kwargs: object) -> None:
    wrapper._check_forward_args(x, *args, **kwargs)


def resolved_config(tuner: "BaseTuner", model: nn.Module, config: "PeftConfig") -> "PeftConfig":
    """A copy that names its targets, where they were left to a default or to "all-linear"."""
    from peft.tuners.tuners_utils import _maybe_include_all_linear_layers

    config = tuner._prepare_adapter_config(copy.deepcopy(config), tuner.get_model_config(model))
    return _maybe_include_all_linear_layers(config, model)


def is_target(tuner: "BaseTuner", config: "PeftConfig", name: str) -> bool:
    return bool(tuner._check_target_module_exists(config, name))


def adapts_a_stack(wrapper: "ParamWrapper") -> bool:
    if not hasattr(wrapper, "_param_ndim"):
        raise VersionError(
            f"an adapter on a patched model {compat.lacking('peft', 'ParamWrapper._param_ndim')}"
        )
    return wrapper._param_ndim == 3
