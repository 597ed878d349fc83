"""`quantize_model` and `export_vllm`."""

import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from transformers import PreTrainedModel

from hmc_hf._publish import new_folder
from hmc_hf._quantized import carried, mxfp8
from hmc_hf._quantized.quantizer import Quantizer, quantized_modules
from hmc_hf._quantized.recipes import Recipe, check_format, largest
from hmc_hf._report import pattern_of
from hmc_kernels import FallbackWarning
from hmc_kernels._core.disk_tensor import DiskTensor
from hmc_kernels._core.quantized import BLOCK
from hmc_patches import patcher
from hmc_patches.compat.torch import own_children
from hmc_patches.compat.transformers import CONVERSIONS, HAS_ADAPTERS, require_quantizing
from hmc_patches.core.weights import SCALE, UNQUANTIZED, format_of
from hmc_patches.modules import precision
from hmc_patches.quantized import key_mappings, modules, targets
from hmc_patches.quantized.stacks import is_columnwise

Model = TypeVar("Model", bound=PreTrainedModel)
VLLM_SCALE = "_scale"


def announce(choice: targets.Choice) -> None:
    if not choice.weights:
        reasons = "; ".join(dict.fromkeys((choice.refused | choice.high_precision).values()))
        raise ValueError(f"this model has no linear layer or expert block that can be quantized ({reasons})")
    if choice.refused:
        lines = dict.fromkeys(f"{pattern_of(name)}: {reason}" for name, reason in choice.refused.items())
        warnings.warn(
            "hmc_hf: these modules are not quantized:\n" + "\n".join(lines), FallbackWarning, stacklevel=3
        )


def check_for_vllm(quantized: dict[str, tuple[Sequence[int], bool]]) -> None:
    """Takes each key's shape, and whether its blocks run down its columns."""
    for key, (shape, columnwise) in quantized.items():
        if columnwise or shape[-1] % BLOCK:
            raise ValueError(
                f"vLLM's layout needs whole blocks along the last axis, which {key} lacks: skip its module"
            )
    if stacked := [key for key, (shape, _) in quantized.items() if len(shape) > 2]:
        message = f"hmc_hf: {stacked[0]} is stacked, and vLLM reads such scales for some families only"
        warnings.warn(message, FallbackWarning, stacklevel=3)


def _check_quantizable(model: PreTrainedModel) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers PreTrainedModel, not {type(model).__name__}: "
            "quantize it before wrapping it or adding adapters"
        )
    if getattr(model, "hf_quantizer", None) is not None or any(quantized_modules(model)):
        raise ValueError(
            "this model is already quantized, and quantizing twice would add error: load the original"
        )
    if any("base_layer" in own_children(module) for module in model.modules()):
        raise ValueError("this model has adapters: quantize before adding them, or merge them first")
    if absent := [
        name for name, weight in model.named_parameters() if weight.is_meta or isinstance(weight, DiskTensor)
    ]:
        raise ValueError(
            f"{absent[0]} is offloaded, on disk or not loaded: "
            "for a model that does not fit, run `hmc-hf quantize SRC DST`"
        )


def quantize_model(model: Model, *, format: str = "mxfp8", skip: Sequence[str] = ()) -> Model:
    """Freeze the linear layers and experts in a packed format. It works in place, and returns the model.

    Gates, indexers and hyper-connections stay as they are. Gradients pass through the packed layers, so
    adapters can train on top. `save_pretrained` then writes a quantized checkpoint, with the tensors that the
    original has and the model never loads, such as draft layers.

    Args:
        model: A transformers model whose weights are all loaded. It may be patched before or after.
        format: "mxfp8", "int8", "int4", "nvfp4" or "mxfp4". Four bits are for the routed experts, if there
            are any, and the other layers get "int8". All but "mxfp8" also pack the output head and an
            embedding that is tied to it, and are saved as compressed-tensors.
        skip: More modules to leave, with all inside them: globs for their names or the names' ends.
    """
    require_quantizing()
    check_format(format)
    _check_quantizable(model)
    choice = targets.choose(model, precision.check_patterns("skip", skip), with_head=format != "mxfp8")
    transforms = key_mappings.saving_transforms(model)
    shapes = key_mappings.saved_shapes(model, transforms)
    choice.fit(model, key_mappings.trace(model, transforms, shapes)[0], shapes, for_stock=format == "mxfp8")
    recipe = Recipe(model, choice, format)
    names = sorted(choice.parameters())
    recipe.note((name.rpartition(".")[0], largest(name, model.get_parameter(name))) for name in names)
    announce(choice)
    unloaded = carried.of_plain(model)
    try:
        for name, weights in choice.weights.items():  # one at a time, so that memory only shrinks
            if name in choice.tied:
                continue
            module = model.get_submodule(name)
            packed = {
                key: recipe.quantize(name, getattr(module, key), is_columnwise(module)) for key in weights
            }
            modules.set_quantized(module, packed, None)
            modules.freeze(module)
            for head in (head for head, embedding in choice.tied.items() if embedding == name):
                modules.tie(model, head, name)
    finally:  # even if memory runs out on the way, the model runs and saves as what it now is
        if any(quantized_modules(model)):
            Quantizer.adopt(model, unloaded)
            patcher.refresh(model)
    for name, reason in (choice.high_precision | choice.refused).items():
        vars(model.get_submodule(name))[UNQUANTIZED] = reason
    return model


def export_vllm(
    model: PreTrainedModel, folder: str | os.PathLike[str], *, max_shard_size: int | str = "5GB"
) -> None:
    """Save an MXFP8 model in ModelOpt's layout, which vLLM and vllm-ascend read, into a new or empty folder.

    `hmc_hf.from_pretrained` opens it too. transformers by itself would load it unscaled.
    """
    if not isinstance(model, PreTrainedModel) or getattr(model, HAS_ADAPTERS, False):
        raise TypeError("export_vllm takes a transformers PreTrainedModel without adapters")
    found = {format_of(module) for _, module in quantized_modules(model)}
    if found != {"mxfp8"} or model.config.quantization_config["quant_method"] != "mxfp8":
        state = " and ".join(sorted(map(str, found))) or "not quantized: call quantize_model"
        state += ": save_pretrained writes what vLLM reads" * bool(found & {"int4", "int8", "nvfp4"})
        raise ValueError(f"export_vllm needs an MXFP8 model, and this one is {state}")
    own = vars(model)[CONVERSIONS]
    shapes = key_mappings.saved_shapes(model, own) | model.hf_quantizer.carried.shapes
    quantized = [key for key in shapes if key + SCALE in shapes]
    check_for_vllm({key: (shapes[key], shapes[key][-2] != shapes[key + SCALE][-2]) for key in quantized})
    excluded = mxfp8.vllm_exclusions(shapes, quantized, ())
    aliases = key_mappings.Aliases({key + VLLM_SCALE: key + SCALE for key in quantized})
    with new_folder(Path(folder)) as stage:
        vars(model)[CONVERSIONS] = [aliases, *own]
        try:
            model.save_pretrained(stage, max_shard_size=max_shard_size)
        finally:
            vars(model)[CONVERSIONS] = own
        mxfp8.write_vllm_settings(stage, json.loads((stage / "config.json").read_text()), excluded)
