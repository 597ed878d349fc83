"""Experts as separate linear layers, which is how quantizers save them and vLLM reads them in any family."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import dot_natural_key

from hmc_patches.core.weights import unquantized_class

_PROJECTIONS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}
_SPLIT = re.compile(r"(.+)\.(\d+)\.(gate_proj|up_proj|down_proj)\.weight")


def is_columnwise(module: nn.Module) -> bool:
    """Whether the module's weights are [..., inputs, outputs]."""
    return (
        bool(vars(module).get("is_transposed")) or unquantized_class(module).__name__ == "Llama4TextExperts"
    )


class Stack(NamedTuple):
    """The keys that make one parameter.

    Attributes:
        projections: The keys of the gate's matrices and then of the up projection's, or of the only one.
        interleaved: Their rows take turns.
    """

    target: str
    projections: list[list[str]]
    interleaved: bool = False

    @property
    def keys(self) -> list[str]:
        return [key for keys in self.projections for key in keys]

    def rows(self, expert: Tensor) -> tuple[Tensor, ...]:
        """A view of each projection in one expert's [outputs, ...]."""
        count = len(self.projections)
        return expert.unflatten(0, (-1, count)).unbind(1) if self.interleaved else expert.chunk(count)


def stack_of(model: nn.Module, target: str) -> Stack | None:
    """With the names that its matrices would have in memory."""
    owner, _, last = target.rpartition(".")
    if last not in _PROJECTIONS:
        return None
    module = model.get_submodule(owner)
    experts = range(len(getattr(module, last)))
    keys = [[f"{owner}.{expert}.{name}.weight" for expert in experts] for name in _PROJECTIONS[last]]
    return Stack(target, keys, not vars(module).get("is_concatenated", True))


def split(stack: Stack, tensor: Tensor, ending: str = "") -> dict[str, Tensor]:
    """Of [experts, outputs, ...]."""
    return {
        keys[number] + ending: rows
        for number, expert in enumerate(tensor)
        for keys, rows in zip(stack.projections, stack.rows(expert), strict=True)
    }


def find(model: PreTrainedModel, unexpected_keys: Mapping[str, str]) -> list[Stack]:
    """The split experts among keys that the family's converters left over, given their names in memory."""
    known, prefix = dict(model.named_parameters()), f"{model.base_model_prefix}."
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(unexpected_keys, key=dot_natural_key):
        name = unexpected_keys[key]
        for own in (name, prefix + name, name.removeprefix(prefix)):
            if not (match := _SPLIT.fullmatch(own)):
                break
            stacks = (f"{match[1]}.{last}" for last, names in _PROJECTIONS.items() if match[3] in names)
            if target := next((target for target in stacks if target in known), None):
                found[target][own] = key
                break
    stacks_found = []
    for target, keys in found.items():
        stack = stack_of(model, target)
        assert stack is not None
        projections = [[keys[name] for name in names if name in keys] for names in stack.projections]
        stacks_found.append(stack._replace(projections=projections))
    return stacks_found
