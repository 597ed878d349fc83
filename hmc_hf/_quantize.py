"""`quantize_model` and `export_vllm`."""

import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hmc_hf._publish import new_folder
from hmc_hf._quantized import carried, formats
from hmc_hf._quantized.quantizer import Quantizer, quantized_modules
from hmc_hf._report import pattern_of
from hmc_kernels import FallbackWarning
from hmc_kernels._core.quantized import BLOCK, QuantizedWeight
from hmc_kernels._ops.quantize import Quantize
from hmc_patches import patcher
from hmc_patches.compat.torch import own_children
from hmc_patches.compat.transformers import CONVERSIONS, HAS_ADAPTERS, require_quantizing
from hmc_patches.core.weights import SCALE, UNQUANTIZED, format_of
from hmc_patches.modules import precision
from hmc_patches.quantized import key_mappings, modules, targets

Model = TypeVar("Model", bound=PreTrainedModel)
VLLM_SCALE = "_scale"


def quantize_weight(weight: Tensor, columnwise: bool) -> QuantizedWeight:
    out = Quantize(x=weight, rowwise=not columnwise, columnwise=columnwise).apply()
    quantized = out.by_row or out.by_column
    assert quantized is not None
    return quantized


def check_finite(name: str, weight: Tensor) -> None:
    if not all(bound.isfinite() for bound in torch.aminmax(weight.detach())):
        raise ValueError(
            f"{name} holds NaN or Inf, which would spread through its block: repair the weights first"
        )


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
    if absent := [name for name, weight in model.named_parameters() if weight.is_meta]:
        raise ValueError(
            f"{absent[0]} is offloaded or not loaded: "
            "for a model that does not fit, run `hmc-hf quantize SRC DST`"
        )


def quantize_model(model: Model, *, skip: Sequence[str] = ()) -> Model:
    """Freeze the linear layers and experts as packed MXFP8. It works in place, and returns the model.

    Gates, the output head, embeddings, indexers and hyper-connections stay as they are. Gradients pass
    through the packed layers, so adapters can train on top. `save_pretrained` then writes a quantized
    checkpoint, with the tensors that the original has and the model never loads, such as draft layers.

    Args:
        model: A transformers model whose weights are all loaded. It may be patched before or after.
        skip: More modules to leave, with all inside them: globs for their names or the names' ends.
    """
    require_quantizing()
    _check_quantizable(model)
    choice = targets.choose(model, precision.check_patterns("skip", skip))
    transforms = key_mappings.saving_transforms(model)
    shapes = key_mappings.saved_shapes(model, transforms)
    choice.fit(model, key_mappings.trace(model, transforms, shapes)[0], shapes)
    for name in sorted(choice.parameters()):
        check_finite(name, model.get_parameter(name))
    announce(choice)
    unloaded = carried.of_plain(model)
    try:
        for name, weights in choice.weights.items():  # one at a time, so that memory only shrinks
            module = model.get_submodule(name)
            columnwise = targets.is_columnwise(module)
            modules.set_quantized(
                module, {key: quantize_weight(getattr(module, key), columnwise) for key in weights}, None
            )
            modules.freeze(module)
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
        raise ValueError(f"export_vllm needs an MXFP8 model, and this one is {state}")
    own = vars(model)[CONVERSIONS]
    shapes = key_mappings.saved_shapes(model, own) | model.hf_quantizer.carried.shapes
    quantized = [key for key in shapes if key + SCALE in shapes]
    check_for_vllm({key: (shapes[key], shapes[key][-2] != shapes[key + SCALE][-2]) for key in quantized})
    excluded = formats.vllm_exclusions(shapes, quantized, ())
    aliases = key_mappings.Aliases({key + VLLM_SCALE: key + SCALE for key in quantized})
    with new_folder(Path(folder)) as stage:
        vars(model)[CONVERSIONS] = [aliases, *own]
        try:
            model.save_pretrained(stage, max_shard_size=max_shard_size)
        finally:
            vars(model)[CONVERSIONS] = own
        formats.write_vllm_settings(stage, json.loads((stage / "config.json").read_text()), excluded)
