"""A quantized model's subclass, which loads, saves and tells its dtype with packed weights in mind."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hmc_hf._quantized import compressed
from hmc_hf._quantized.carried import Carried, add_other_files
from hmc_hf._quantized.reading import Plan
from hmc_patches.compat.torch import own_parameters
from hmc_patches.compat.transformers import CONVERSIONS, HAS_ADAPTERS, LOAD_WEIGHTS
from hmc_patches.core.copies import Members, make_subclass
from hmc_patches.core.forwards import by_name, parameters_of
from hmc_patches.core.sharded import own_classes
from hmc_patches.core.swap import set_class, unswap
from hmc_patches.core.weights import quantization_of
from hmc_patches.quantized import key_mappings

_PLAIN_CLASS = "_hmc_plain_class"
#: During a save: whether it writes the family's names on disk, and not those in memory.
converting: ContextVar[bool | None] = ContextVar("converting", default=None)


def described(model: PreTrainedModel, carried: Carried) -> tuple[compressed.Writer, compressed.Contents]:
    writer = compressed.Writer(model, key_mappings.saving_transforms(model))
    forms = {**writer.forms, **carried.forms}
    plain = {key: shape for key, shape in (writer.shapes | carried.shapes).items() if key not in forms}
    return writer, compressed.Contents(forms, plain)


def describe_as_compressed(model: PreTrainedModel, carried: Carried) -> compressed.Writer:
    writer, contents = described(model, carried)
    model.config.quantization_config = compressed.settings(*contents)
    return writer


@contextlib.contextmanager
def _writing_compressed(model: PreTrainedModel) -> Iterator[None]:
    writer, own = describe_as_compressed(model, model.hf_quantizer.carried), vars(model)[CONVERSIONS]
    vars(model)[CONVERSIONS] = [key_mappings.WholeConversion(writer)]
    try:
        yield
    finally:
        vars(model)[CONVERSIONS] = own


def _first_owner(model: nn.Module) -> nn.Module:
    """The module that has the model's first parameter."""
    owners = (one for one in model.modules() if any(t is not None for t in own_parameters(one).values()))
    return next(owners, model)


def saving_members(stock: type[PreTrainedModel]) -> Members:
    """Those of a quantized model, and of a model inside it whose embedding is packed."""

    @functools.wraps(stock.save_pretrained)
    def save_pretrained(self: PreTrainedModel, *args: object, **kwargs: object) -> None:
        """transformers does not tell a quantizer which names it is about to write, so the model does."""
        call = by_name(parameters_of(stock.save_pretrained), args, kwargs)
        converted, quantizer = bool(call.get("save_original_format", True)), vars(self).get("hf_quantizer")
        is_compressed = getattr(quantizer, "is_compressed", False) and not getattr(self, HAS_ADAPTERS)
        if is_compressed and not converted:
            raise ValueError(
                "compressed-tensors has no place for stacked experts: leave out save_original_format"
            )
        token = converting.set(converted)
        try:
            with _writing_compressed(self) if is_compressed else contextlib.nullcontext():
                stock.save_pretrained(self, *args, **kwargs)
        finally:
            converting.reset(token)
        if (
            quantizer
            and not getattr(self, HAS_ADAPTERS)
            and call.get("is_main_process", True)
            and self.should_save_on_this_rank(True)
        ):
            add_other_files(self, Path(call["save_directory"]))

    def dtype(self: PreTrainedModel) -> torch.dtype:
        """Stock takes that of the first float, which would be the embedding's scale."""
        first: Any = _first_owner(self)
        return first.compute_dtype if quantization_of(first) else stock.dtype.fget(self)

    @functools.wraps(stock.resize_token_embeddings)
    def resize(self: PreTrainedModel, *args: object, **kwargs: object) -> nn.Module:
        ends = filter(None, (self.get_input_embeddings(), self.get_output_embeddings()))
        if any(map(quantization_of, ends)) and any(size is not None for size in (*args, *kwargs.values())):
            raise ValueError(
                "a packed embedding or head cannot be resized: do that before quantizing, or dequantize"
            )
        return stock.resize_token_embeddings(self, *args, **kwargs)

    def load(
        model: PreTrainedModel, state_dict: object, checkpoint_files: object, load_config: Any, **more: object
    ) -> Any:
        """Gives the loader the tensors as the quantizer's plan has them, in place of the files."""
        plan: Plan | None = getattr(load_config.hf_quantizer, "take_plan", lambda: None)()
        if plan is None:
            return getattr(stock, LOAD_WEIGHTS)(model, state_dict, checkpoint_files, load_config, **more)
        with plan.matrices.reader as reader:
            reader.may_map = not load_config.disable_mmap
            # Only a tensor that needs no conversion can be offloaded where it lies.
            own = (key for key, lazy in plan.tensors.items() if getattr(lazy.tensor, "key", None) == key)
            index = {"weight_map": {key: reader.entries[key].path for key in own}}
            load_config = dataclasses.replace(load_config, sharded_metadata=index)
            info, offloaded = getattr(stock, LOAD_WEIGHTS)(
                model, plan.tensors, checkpoint_files, load_config, **more
            )
        for target, source in model.all_tied_weights_keys.items():
            if source in (offloaded or ()):
                offloaded.setdefault(target, offloaded[source])
        return info, offloaded

    return {
        "save_pretrained": save_pretrained,
        "dtype": property(dtype),
        "resize_token_embeddings": resize,
        LOAD_WEIGHTS: staticmethod(load),
        _PLAIN_CLASS: stock,
    }


def quantized_class(plain: type[PreTrainedModel]) -> type[PreTrainedModel]:
    return make_subclass(plain, saving_members)


def set_classes(model: PreTrainedModel, quantized: bool) -> None:
    """They go under any patch, which `patcher.refresh` then puts back."""
    with own_classes(model):
        for one in (one for one in model.modules() if isinstance(one, PreTrainedModel)):
            is_ours = quantized and (one is model or quantization_of(_first_owner(one)) is not None)
            if is_ours or hasattr(type(one), _PLAIN_CLASS):
                unswap(one)
                plain = vars(type(one)).get(_PLAIN_CLASS, type(one))
                set_class(one, quantized_class(plain) if is_ours else plain)
