"""Counts a model's weights and arithmetic by what they are for."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hmc_hf._report import PatchReport
from hmc_patches.modules import experts

_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "moe_top_k", "top_k")
_RECURRENT = re.compile(r"DeltaNet|DeltaAttention|LinearAttention|LightningAttention|Mamba|Mixer")
#: For each value of a recurrent state and each token, in the chunked forms that transformers runs.
_FLOP_OF_STATE, _USUAL_STATE_WIDTH = 12, 128


@dataclass
class Census:
    """Counts are of values, in all layers. The language model's alone take part in a step.

    Attributes:
        active: The experts' that one token uses.
        routed: The experts, the inputs and the width of the largest block.
        other: Those that quantizing leaves alone, and towers.
        adapted: What LoRA of rank 1 adds to linear layers and experts.
        queries: The width of attention's queries, and `cached` that of its keys and values.
        stock: For each kind of module that stays stock, its arithmetic for one token.
    """

    layers: int
    hidden: int
    vocabulary: int
    top_k: int
    experts: int = 0
    active: int = 0
    routed: tuple[int, int, int] = (1, 1, 1)
    linear: int = 0
    head: int = 0
    other: int = 0
    adapted: int = 0
    queries: int = 0
    cached: int = 0
    recurrent: int = 0
    stock: Counter[str] = field(default_factory=Counter)

    def attention_flop(self, tokens: int) -> int:
        """For one token among this many."""
        return 2 * self.queries * tokens

    def flop(self, tokens: int) -> int:
        return 2 * (self.active + self.linear + self.head) + self.attention_flop(tokens) + self.recurrent


def _first_integer(owners: list[Any], names: tuple[str, ...], otherwise: int) -> int:
    values = (getattr(owner, name, None) for name in names for owner in owners)
    return next((value for value in values if isinstance(value, int) and value > 0), otherwise)


def _count_experts(census: Census, module: nn.Module, count: int) -> int:
    """Returns the values that one token uses."""
    stacks = [weight for weight in module.parameters() if weight.ndim == 3]
    values, count = sum(weight.numel() for weight in module.parameters()), len(stacks[0]) if stacks else count
    census.experts += values
    census.active += (active := values * min(census.top_k, count) // count)
    census.adapted += sum(count * sum(stack.shape[1:]) for stack in stacks)
    shape = count, census.hidden, max(1, values // (3 * count * census.hidden))
    census.routed = max(census.routed, shape, key=math.prod)
    return active


def _attention_widths(module: nn.Module, config: Any, hidden: int) -> tuple[int, int]:
    heads = _first_integer([module, config], ("num_heads", "num_attention_heads"), 1)
    width = _first_integer([module, config], ("qk_head_dim", "head_dim"), hidden // heads)
    shared = _first_integer([module, config], ("num_key_value_heads",), heads)
    return heads * width, _first_integer([config], ("kv_lora_rank",), 2 * shared * width)


def take(model: PreTrainedModel, report: PatchReport, tokens: int) -> Census:
    """Of a patched model on the meta device, for sequences of this many tokens."""
    config, modules = model.config.get_text_config(decoder=True), dict(model.named_modules())
    rows, head = {row.module: row for row in report.rows}, model.get_output_embeddings()
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    gates = [modules[row.module] for row in report.rows if row.kind == "gate"]
    layers = _first_integer([config], ("num_hidden_layers",), 1)
    census = Census(layers, hidden, vocabulary, _first_integer([config, *gates], _TOP_K, 1))
    count = _first_integer([config, *gates], ("num_experts", "n_routed_experts", "num_local_experts"), 1)
    inside = {*model.get_decoder().modules(), head}
    for name, module in modules.items():
        row, flop, kind = rows.get(name), 0, type(module).__name__
        if module not in inside:
            continue
        if experts.recognises(module):
            inside -= set(module.modules())
            flop = 2 * _count_experts(census, module, count)
        elif isinstance(module, nn.Linear):
            flop = 2 * module.weight.numel()
            census.head += module.weight.numel() * (module is head)
            census.linear += module.weight.numel() * (module is not head)
            census.adapted += sum(module.weight.shape) * (module is not head)
        elif _RECURRENT.search(kind) and (
            inner := [m for m in module.children() if isinstance(m, nn.Linear)]
        ):
            flop, row = _FLOP_OF_STATE * _USUAL_STATE_WIDTH * inner[-1].in_features, None
            census.recurrent += flop
        elif kind.endswith(("Attention", "MLA")):
            queries, cached = _attention_widths(module, config, hidden)
            census.queries, census.cached = census.queries + queries, census.cached + cached
            flop = 2 * queries * tokens
        if flop and not (row and row.patched):
            census.stock[kind] += flop
    census.other = max(0, model.num_parameters() - census.experts - census.linear - census.head)
    return census
