"""Which of a model's weights can be quantized, and along which axis their blocks run."""

import ast
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import cast

from torch import Tensor, nn
from transformers import PreTrainedModel

from hmc_kernels._interface import BLOCK, QUANTIZABLE
from hmc_patches.compat.torch import own_parameters
from hmc_patches.core.state import Probed, tensor_unsupported_reason
from hmc_patches.core.swap import has_forward_override, stock_class
from hmc_patches.modules import precision
from hmc_patches.quantized import modules
from hmc_patches.quantized.key_mappings import KeyMapping, lost_by_stock
from hmc_patches.quantized.stacks import is_columnwise


def _chains_in(method: FunctionType) -> Iterator[str]:
    try:
        # Under an `if`, because a method is indented.
        tree = ast.parse(f"if True:\n {inspect.getsource(method)}")
    except (OSError, SyntaxError):  # with no source to read, any two of its names may be a chain
        yield from map(".".join, itertools.permutations(method.__code__.co_names, 2))
        return
    for node in ast.walk(tree):
        names: list[str] = []
        while isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            names, node = [node.attr, *names], node.value
        if len(names) > 1:
            yield ".".join(names)


@functools.cache
def _attribute_chains(cls: type) -> frozenset[str]:
    """Each `a.b` and `a.b.c` that the class's methods read of some object.

    From their source: a run would miss the branches for decoding, for other devices and for other inputs.
    """
    owners = itertools.takewhile(
        lambda c: c is not nn.Module and not c.__name__.endswith("PreTrainedModel"), cls.__mro__
    )
    methods = [
        inspect.unwrap(m)
        for owner in owners
        for name, m in vars(owner).items()
        if name != "__init__" and inspect.isfunction(m)
    ]
    return frozenset(chain for method in methods for chain in _chains_in(method))


def read_by_parents(model: nn.Module) -> set[str]:
    """The parameters that a module reads past their owner's forward. It would take codes for values."""
    leaves = {name for module in model.modules() for name in own_parameters(module)}
    read: set[str] = set()
    for prefix, module in model.named_modules():
        # A chain may start at an item of a list of layers, so it counts for any descendant.
        ends = tuple(
            f".{chain}"
            for chain in _attribute_chains(cast(type, stock_class(module)))
            if chain.rpartition(".")[2] in leaves
        )
        if ends or isinstance(module, PreTrainedModel):
            names = [name for name, _ in module.named_parameters(prefix, remove_duplicate=False)]
            read.update(name for name in names if f".{name.removeprefix(prefix)}".endswith(ends))
            # Its `dtype` is that of its first weight. One whose embedding is packed gets another `dtype`.
            if isinstance(module, PreTrainedModel) and names:
                is_embedding = isinstance(model.get_submodule(_owner(names[0])), nn.Embedding)
                read.update(() if is_embedding else names[:1])
    return read


@dataclass
class Choice:
    """What to quantize, by module name.

    Attributes:
        weights: The names of a module's weights to quantize.
        high_precision: Why a module is meant to keep high precision.
        refused: Why a module cannot be quantized.
        tied: For an output head, the embedding whose weight it shares. Both are among `weights`.
    """

    weights: dict[str, list[str]] = field(default_factory=dict)
    high_precision: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    tied: dict[str, str] = field(default_factory=dict)

    def parameters(self) -> set[str]:
        return {f"{module}.{name}" for module, names in self.weights.items() for name in names}

    def fit(
        self,
        model: PreTrainedModel,
        mappings: Iterable[KeyMapping],
        shapes: Mapping[str, Sequence[int]],
        for_stock: bool,
    ) -> None:
        """Gives up the modules whose place in files with these keys has no room for scales.

        MXFP8 is saved `for_stock`, and the other formats as matrices of [outputs, inputs].
        """
        eligible = self.weights.keys() | self.high_precision.keys() | self.refused.keys()
        groups = [
            (mapping, set(mapping.convert(model, shapes)))
            for mapping in mappings
            if _owner(mapping.target) in eligible
        ]
        for _ in range(2):  # giving up a module can leave another of its weights alone in a group
            chosen = self.parameters()
            for mapping, names in groups:
                if chosen & names and not (mapping.keeps_rows and chosen >= names):
                    self._give_up(names, "it is saved in one tensor with a weight that is not quantized")
        if not for_stock:
            for mapping, names in groups:
                source, target = (
                    shapes[next(iter(mapping.sources))],
                    model.get_parameter_or_buffer(mapping.target),
                )
                is_flipped = is_columnwise(model.get_submodule(_owner(mapping.target)))
                if len(source) == 2 and is_flipped != mapping.transposes(source, target.shape):
                    self._give_up(names & self.parameters(), "this family saves it transposed")
            return
        # A few odd layers must not close to transformers a file whose experts it can open.
        lost, chosen = lost_by_stock(model, shapes), self.parameters()
        odd = {name for mapping, names in groups if lost & mapping.sources.keys() for name in names & chosen}
        if all(model.get_parameter(name).ndim == 2 for name in odd):
            self._give_up(odd, "transformers would lose its scales in this family's files")

    def _give_up(self, parameters: Iterable[str], reason: str) -> None:
        for module in sorted(set(map(_owner, parameters)) & self.weights.keys()):
            del self.weights[module]
            self.refused[module] = reason


def _owner(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _unsupported_reason(module: nn.Module, weights: Mapping[str, Tensor], probed: Probed) -> str | None:
    for name, weight in weights.items():
        if reason := tensor_unsupported_reason(name, weight):
            return reason
        if weight.dtype not in QUANTIZABLE:
            return f"{name} is {weight.dtype}"
    if has_forward_override(module):
        return "another library has replaced or wrapped its forward"
    if reason := modules.unsupported_reason(module, probed):
        return reason
    for weight in weights.values():
        inputs = weight.shape[-2 if is_columnwise(module) else -1]
        if inputs % BLOCK or not weight.numel():
            return f"its {inputs} inputs are no multiple of {BLOCK}, which other readers of the file need"
    return None if weights else "it has no weights of its own"


def _choose_head(model: PreTrainedModel, choice: Choice, skip: Sequence[str], exposed: set[str]) -> None:
    """The output head, with any embedding that is tied to it: both or neither."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear):
        return
    owners = {name: m for name, m in model.named_modules() if own_parameters(m).get("weight") is head.weight}
    name = next(name for name, module in owners.items() if module is head)
    tied = {_owner(key) for pair in model.all_tied_weights_keys.items() for key in pair}
    for own, module in owners.items():
        reason = precision.asked_to_keep(model, own, skip)
        if f"{own}.weight" in exposed:
            reason = reason or f"the model reads {own}.weight directly"
        if len(owners) > 1 and (len(owners) > 2 or own not in tied):
            reason = reason or "another module shares its weight"
        if reason := reason or _unsupported_reason(module, {"weight": head.weight}, {}):
            choice.high_precision[name] = reason
            return
    del choice.high_precision[name]
    choice.weights |= {own: ["weight"] for own in owners}
    for embedding in owners.keys() - {name}:
        choice.tied[name] = embedding


def choose(model: nn.Module, skip: Sequence[str], with_head: bool = False) -> Choice:
    choice = Choice(high_precision=precision.high_precision(model, skip))
    probed: Probed = {}
    exposed = read_by_parents(model)
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    for name, module in model.named_modules():
        if not precision.is_eligible(module) or name in choice.high_precision:
            continue
        own = module.named_parameters(recurse=False)
        weights = {key: weight for key, weight in own if weight.ndim > 1 and not key.endswith("bias")}
        if any(f"{name}.{key}" in exposed for key in weights):
            choice.refused[name] = "its parent reads its weight directly"
        elif any(owners[id(weight)] > 1 for weight in weights.values()):
            choice.refused[name] = "another module shares its weight"
        elif reason := _unsupported_reason(module, weights, probed):
            choice.refused[name] = reason
        else:
            choice.weights[name] = list(weights)
    if with_head and choice.weights:
        _choose_head(model, choice, skip, exposed)
    return choice
