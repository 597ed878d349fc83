"""`quantize_model` and `export_vllm`."""

import contextlib
import copy
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from transformers import PreTrainedModel

from hmc_hf._publish import new_folder
from hmc_hf._quantized import carried, vllm
from hmc_hf._quantized.files import read_json
from hmc_hf._quantized.model_class import described
from hmc_hf._quantized.quantizer import Quantizer, quantized_modules
from hmc_hf._quantized.recipes import Recipe, check_format, largest
from hmc_hf._report import pattern_of
from hmc_kernels import FallbackWarning
from hmc_kernels._core.disk_tensor import DiskTensor
from hmc_patches import patcher
from hmc_patches.compat.torch import own_children
from hmc_patches.compat.transformers import CONVERSIONS, HAS_ADAPTERS, require_quantizing
from hmc_patches.core.weights import UNQUANTIZED
from hmc_patches.modules import precision
from hmc_patches.quantized import key_mappings, modules, targets
from hmc_patches.quantized.stacks import is_columnwise

Model = TypeVar("Model", bound=PreTrainedModel)


def announce(choice: targets.Choice) -> None:
    if not choice.weights:
        reasons = "; ".join(dict.fromkeys((choice.refused | choice.high_precision).values()))
        raise ValueError(f"this model has no linear layer or expert block that can be quantized ({reasons})")
    if choice.refused:
        lines = dict.fromkeys(f"{pattern_of(name)}: {reason}" for name, reason in choice.refused.items())
        warnings.warn(
            "hmc_hf: these modules are not quantized:\n" + "\n".join(lines), FallbackWarning, stacklevel=3
        )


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
        raise ValueError(
            "this model has adapters: quantize before adding them, or save them and run hmc-hf merge --format"
        )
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


@contextlib.contextmanager
def _saving_as_compressed(model: PreTrainedModel) -> Iterator[None]:
    own, conversions, settings = (
        model.hf_quantizer,
        vars(model)[CONVERSIONS],
        model.config.quantization_config,
    )
    model.hf_quantizer = other = copy.copy(own)
    other.is_compressed, other.carried = True, own.carried.as_compressed()
    try:
        other.carried.attach(model)
        yield
    finally:
        model.hf_quantizer, vars(model)[CONVERSIONS], model.config.quantization_config = (
            own,
            conversions,
            settings,
        )


def export_vllm(
    model: PreTrainedModel, folder: str | os.PathLike[str], *, max_shard_size: int | str = "5GB"
) -> None:
    """Save a quantized model for vLLM, with its tokenizer, into a new or empty folder.

    It raises `ValueError` for one that vLLM could not load. MXFP8 gets ModelOpt's layout, which vllm-ascend
    reads too, and which transformers without hmc_hf would load unscaled. Other formats are written as
    `save_pretrained` writes them.
    """
    if not isinstance(model, PreTrainedModel) or getattr(model, HAS_ADAPTERS, False):
        raise TypeError("export_vllm takes a transformers PreTrainedModel without adapters: see hmc-hf merge")
    if not any(quantized_modules(model)):
        raise ValueError(
            "export_vllm needs a quantized model, and this one is not quantized: call quantize_model"
        )
    is_mxfp8 = model.config.quantization_config["quant_method"] == "mxfp8"
    with _saving_as_compressed(model) if is_mxfp8 else contextlib.nullcontext():
        if model.hf_quantizer.is_compressed:
            vllm.check(model, *(contents := described(model, model.hf_quantizer.carried)[1]))
        with new_folder(Path(folder)) as stage:
            model.save_pretrained(stage, max_shard_size=max_shard_size)
            if is_mxfp8:
                vllm.write_modelopt_settings(stage, read_json(str(stage / "config.json")), contents.plain)
