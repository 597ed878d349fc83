"""Writes quantized weights as compressed-tensors, with the experts split."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform

from hmc_hf._quantized.formats import VERSION, VERSION_KEY
from hmc_hf._quantized.layouts import LAYOUTS, key_of
from hmc_kernels._core.decode import e8m0_values
from hmc_kernels._core.quantized import FORMATS, ROWWISE, QuantizedWeight, count_blocks
from hmc_patches.compat.transformers import as_saved
from hmc_patches.core.weights import ENDINGS, quantization_of, split_ending, stored
from hmc_patches.quantized import key_mappings, stacks

_PARTS = {ending: part for part, ending in ENDINGS.items()}
_EXPERTS = re.compile(r"(.+)\.(experts\.\w+(\.weight)?|(in|out)put_linear\.weight)")
_FIRST_EXPERT = re.compile(r"(.+)\.experts\.0\.\w+\.weight")
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


class Form(NamedTuple):
    """How a matrix of [outputs, inputs] is quantized."""

    format: str
    block: tuple[int, ...]
    inputs: int
    has_zero_points: bool

    @classmethod
    def of(cls, weight: QuantizedWeight, flips: bool = False) -> "Form":
        block, inputs = weight.block[:: -1 if flips else 1], weight.stored_shape[-2 if flips else -1]
        return cls(weight.format, block, inputs, weight.zero_point is not None)

    @property
    def layout(self) -> str:
        """As `format` in a config names it."""
        spec = FORMATS[self.format]
        if spec.is_integer:
            return "pack-quantized"
        if spec.element == "e2m1":
            return "nvfp4-pack-quantized" if spec.global_scale else "mxfp4-pack-quantized"
        return "mxfp8-quantized" if (spec.scale, self.block) == ("e8m0", ROWWISE) else "float-quantized"

    def group(self) -> dict[str, Any]:
        spec, (height, width) = FORMATS[self.format], self.block
        weights: dict[str, Any] = {
            "num_bits": 8 // spec.per_byte,
            "type": "int" if spec.is_integer else "float",
        }
        weights |= {"symmetric": not self.has_zero_points, "dynamic": False}
        if height > 1:
            weights |= {"strategy": "block", "block_structure": [height, width]}
        elif width > self.inputs or (width == self.inputs > 128 and not self.layout.startswith(("mx", "nv"))):
            weights |= {"strategy": "channel"}
        else:
            weights |= {"strategy": "tensor_group" if spec.global_scale else "group", "group_size": width}
        if self.layout.startswith(("mx", "nv")):
            weights["scale_dtype"] = str(spec.scale_dtypes[0])
        return {
            "format": self.layout,
            "weights": weights,
            "input_activations": None,
            "output_activations": None,
        }

    def write(self, key: str, part: str, tensor: Tensor) -> dict[str, Tensor]:
        """The tensors on disk for one part of the weight that has this key."""
        spec, layout = FORMATS[self.format], LAYOUTS.get(self.layout, LAYOUTS["fp8"])
        bits, shape = 8 // spec.per_byte, (len(tensor), self.inputs)
        if part == "scale":
            if spec.scale == "e8m0":
                tensor = e8m0_values(tensor) if self.layout == "float-quantized" else tensor.view(torch.uint8)
            return {key_of(layout.scales[0], key): tensor}
        if part == "global_scale":  # all its rows are equal
            tensor = tensor[0].clone() if spec.global_scale == "divides" else 1 / tensor[0]
            return {key_of(str(layout.global_scale), key): tensor}
        if part == "zero_point":
            groups = len(tensor), count_blocks(self.inputs, self.block[1])
            return {key_of(str(layout.zero_point), key): layout.zero_packing.write(tensor, groups, bits)}
        if not spec.is_integer:
            return {key_of(layout.codes, key): tensor.view(torch.uint8) if bits == 4 else tensor}
        sizes = torch.tensor(shape, device="cpu")
        return {
            key_of(layout.codes, key): layout.packing.write(tensor, shape, bits),
            key_of(str(layout.shape), key): sizes,
        }


class Contents(NamedTuple):
    """Of a checkpoint, by their keys: its quantized matrices, and the shapes of its other tensors."""

    forms: Mapping[str, Form]
    plain: Mapping[str, tuple[int, ...]]


def write(key: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    parts = (Form.of(weight).write(key, part, tensor) for part, tensor in weight.parts.items())
    return {name: tensor for own in parts for name, tensor in own.items()}


def ignored_modules(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Of the keys that are not quantized. vLLM takes every layer that is not listed for quantized.

    It asks about experts by their block's name, or by those of the first one's matrices, however they lie.
    """
    names = set()
    for key, shape in shapes.items():
        if len(shape) == 2 and key.endswith(".weight"):
            names.add(key.removesuffix(".weight"))
        if found := _EXPERTS.fullmatch(key) if len(shape) == 3 else _FIRST_EXPERT.fullmatch(key):
            block = f"{found[1]}.experts"
            names |= {block, *(f"{block}.0.{name}" for name in _PROJECTIONS)}
    return sorted(names)


def settings(forms: Mapping[str, Form], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """`shapes` has the keys that stay as they are. The commonest scheme is for every other linear layer."""
    named, groups = defaultdict(list), {}
    for key, form in forms.items():
        group = form.group()
        groups[text := str(group)] = group
        named[text].append(key.removesuffix(".weight"))
    commonest = max(named, key=lambda text: len(named[text]))
    # vLLM packs a head or an embedding only if a group names it.
    ends = [name for name in named[commonest] if not any(part.isdecimal() for part in name.split("."))]
    named[commonest] = ["Linear", *ends]
    layouts = {form.layout for form in forms.values()}
    return {
        "quant_method": "compressed-tensors",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{number}": groups[text] | {"targets": sorted(named[text])}
            for number, text in enumerate(sorted(named, key=lambda text: (text != commonest, text)))
        },
        "ignore": ignored_modules(shapes),
        "kv_cache_scheme": None,
        VERSION_KEY: VERSION,
    }


class Names:
    """Takes a model's tensors to their keys on disk. It splits what a family would `save_whole`."""

    def __init__(
        self, model: PreTrainedModel, transforms: list[WeightTransform], save_whole: Iterable[str]
    ) -> None:
        self.model, self.transforms = model, transforms
        self.stacks = {name: stack for name in save_whole if (stack := stacks.stack_of(model, name))}

    def on_disk(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The stacks to split are [experts, outputs, ...]."""
        whole, split = {}, dict[str, Tensor]()
        for key, tensor in tensors.items():
            name, ending = split_ending(key)
            if name in self.stacks:
                split |= stacks.split(self.stacks[name], tensor, ending)
            else:
                whole[key] = tensor
        renamings = key_mappings.renamings_among(self.transforms)
        return as_saved(self.model, self.transforms, whole) | as_saved(self.model, renamings, split)


class Writer:
    """
    Attributes:
        forms: Of each quantized matrix, by its key on disk.
    """

    def __init__(self, model: PreTrainedModel, transforms: list[WeightTransform]) -> None:
        forms, held = {}, {}
        self._flipped: set[str] = set()  # 8-bit floats that are held as [experts, inputs, outputs]
        for prefix, module in model.named_modules():
            for name in getattr(quantization_of(module), "blocks", ()):
                weight, key = stored(module, name), f"{prefix}.{name}"
                flips = stacks.is_columnwise(module) and not weight.transposed
                self._flipped.update([key] * flips)
                forms[key], held[key] = (
                    Form.of(weight, flips),
                    torch.empty(weight.stored_shape, device="meta"),
                )
        saved = as_saved(model, transforms, held)
        sources = {
            key: one.target for one in key_mappings.trace(model, transforms, saved)[0] for key in one.sources
        }
        self._names = Names(
            model, transforms, {name for key, name in sources.items() if saved[key].ndim == 3}
        )
        self.forms = {
            key: forms[name]._replace(inputs=saved[key].shape[-1])
            for key, name in sources.items()
            if name not in self._names.stacks
        }
        for name in self._names.stacks:
            self.forms |= dict.fromkeys(self._names.on_disk({name: held[name]}), forms[name])
        rest = {key: t for key, t in model.state_dict().items() if split_ending(key)[0] not in held}
        rest = {key: torch.empty(tensor.shape, device="meta") for key, tensor in rest.items()}
        self.shapes = {key: tuple(tensor.shape) for key, tensor in self._names.on_disk(rest).items()}

    def __call__(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Any of the model's tensors. Each part of a weight is written by itself."""
        tensors = {key: t.mT if split_ending(key)[0] in self._flipped else t for key, t in tensors.items()}
        written: dict[str, Tensor] = {}
        for key, tensor in self._names.on_disk(tensors).items():
            weight, ending = split_ending(key)
            written |= (
                self.forms[weight].write(weight, _PARTS[ending], tensor)
                if weight in self.forms
                else {key: tensor}
            )
        return {key: tensor.contiguous() for key, tensor in written.items()}
