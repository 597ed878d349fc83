"""What a row of the family table can say."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

#: A constant, or a function that reads the value from the module. Values vary by layer, and users change
#: them, so they are read on every call.
Switches = Mapping[str, Any]


def attribute(name: str) -> Callable[[nn.Module], Any]:
    return lambda module: getattr(module, name)


def resolve(switches: Switches, module: nn.Module) -> dict[str, Any]:
    return {name: value(module) if callable(value) else value for name, value in switches.items()}


@dataclass(frozen=True)
class Stock:
    """A module that the operators do not express."""

    reason: str


@dataclass(frozen=True)
class Gate:
    """A router that returns (logits, weights, indices).

    Attributes:
        routing: Arguments of `hmc_kernels.Routing`, apart from `top_k`.
        project_in: The dtype of the projection: the input's, the weight's, or float32.
        autocast: False where the projection turns autocast off.
        child: The child `nn.Linear` that projects. It is called, so that its adapters and hooks run.
        weight: Where the projection's weight is, when no child is called.
        has_logit_bias: The projection adds `module.bias`.
        float_logits: The logits are widened to float32 before they are scored and returned.
        multiplier: The attribute by which the logits are multiplied.
        cap: The attribute c, if positive, in c * tanh(logits / c).
        bias: The selection bias: a tensor attribute, or a child that adds it to its input.
        argument: The name of forward's second argument: the selection bias, or token ids for `hash_table`.
        bias_if: The attribute that says whether the bias is used.
        weights_dtype: The dtype of the returned weights.
        has_zero_experts: Its last experts are identities, whose ids its parent does not pass on.
    """

    routing: Switches
    project_in: Literal["input", "weight", "float32"] = "input"
    autocast: bool = True
    child: str | None = None
    weight: tuple[str, ...] = ("weight",)
    has_logit_bias: bool = False
    float_logits: bool = False
    multiplier: str | None = None
    cap: str | None = None
    bias: str | None = None
    argument: str | None = None
    bias_if: str | None = None
    hash_table: str | None = None
    weights_dtype: Literal["logits", "input", "float32"] = "logits"
    has_zero_experts: bool = False

    def replace(self, **changes: Any) -> "Gate":
        """A copy with other fields; a name that is no field is one of `routing`'s."""
        own = {name: changes.pop(name) for name in list(changes) if name in self.__dataclass_fields__}
        return dataclasses.replace(self, routing={**self.routing, **changes}, **own)


@dataclass(frozen=True)
class Experts:
    """Experts behind transformers' `ExpertsInterface`, which itself says how their weights are laid out.

    `activation` holds arguments of `hmc_kernels.Activation`, apart from `interleaved`.
    """

    activation: Switches = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    """A model type, and its gates and experts by class name."""

    model_type: str
    gates: Mapping[str, Gate | Stock]
    experts: Mapping[str, Experts | Stock]


@dataclass(frozen=True)
class Mixer:
    """A hyper-connection, or the final collapse.

    Attributes:
        parameters: Its names for phi, alpha and bias.
        mixing: Arguments of `hmc_kernels.Mixing`, apart from `norm_epsilon`.
    """

    parameters: tuple[str, str, str]
    mixing: Switches


@dataclass(frozen=True)
class Layer:
    """A decoder layer, which applies the post itself. `form` says how it calls its blocks."""

    form: Literal["deepseek_v4", "glm5_next", "hy_v4"]


@dataclass(frozen=True)
class Indexer:
    """An indexer that returns token positions.

    Attributes:
        keys: A key for each token, or one for a group of tokens: their gated sum, or their mean.
        rotary: The name of the family's rotary function, for keys by token.
        rotates_tail: It rotates the last values of a head, and not the first.
        own_query: Its queries come from the hidden states, and not from the attention's low-rank query.
    """

    keys: Literal["token", "gated", "mean"] = "token"
    rotary: str = "apply_rotary_pos_emb_interleave"
    rotates_tail: bool = False
    own_query: bool = False


@dataclass(frozen=True)
class LatentAttention:
    """Latent attention over an indexer's picks, which can absorb its `kv_b_proj`."""


@dataclass(frozen=True)
class Recurrent:
    """A layer of linear attention. `form` says how its projections give the operator's operands."""

    form: Literal["qwen3_5", "qwen3_next", "kimi", "mamba2"]


@dataclass(frozen=True)
class V4Part:
    part: Literal["model", "attention", "compressor", "indexer"]
