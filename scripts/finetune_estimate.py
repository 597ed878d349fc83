"""Calculates what each device holds and sends in `hmc-hf finetune --expert-parallel`, for DeepSeek-V4."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from hmc_hf._finetune.model import add_adapters
from hmc_hf._finetune.options import Options

TOKENS = 4096


@dataclass(frozen=True)
class Sizes:
    """Counts of values. `ends` are the final norm and the head, which are gathered once and not twice."""

    dense: int
    ends: int
    experts: int
    dense_adapters: int
    expert_adapters: int
    layers: int
    top_k: int
    hidden: int
    streams: int


def sizes_of(config: Any) -> Sizes:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        ends = model.lm_head.weight.numel() + config.hidden_size
        weights = dict(add_adapters(model, Options())[0].named_parameters())

    def count(adapter: bool, expert: bool) -> int:
        alike = (
            t for name, t in weights.items() if ("lora_" in name, ".experts." in name) == (adapter, expert)
        )
        return sum(weight.numel() for weight in alike)

    shape = (config.num_hidden_layers, config.num_experts_per_tok, config.hidden_size, config.hc_mult)
    return Sizes(count(False, False), ends, count(False, True), count(True, False), count(True, True), *shape)


def estimate(
    sizes: Sizes, devices: int, group: int, tokens: float, lora: bool, width: int
) -> dict[str, float]:
    """Bytes for each device in a step with activation checkpointing. A weight has `width` bytes.

    Traffic is the size of what a device hands to its collectives, its own part included.
    """
    weights, own_experts = (sizes.dense + sizes.experts) / devices, sizes.experts / group
    adapters = sizes.dense_adapters + sizes.expert_adapters / group
    shared_experts = own_experts if devices > group else 0
    shared_adapters = adapters if devices > group else sizes.dense_adapters
    return {
        "state": width * weights + 16 * adapters if lora else 4 * width * weights,
        "kept": width * sizes.layers * tokens * sizes.streams * sizes.hidden,
        "all-to-all": 6 * width * sizes.layers * tokens * sizes.top_k * sizes.hidden,
        "gather": width * (2 * (sizes.dense + shared_experts) - sizes.ends),
        "reduce": 4 * shared_adapters if lora else width * (sizes.dense + shared_experts),
    }


def table() -> str:
    sizes = sizes_of(transformers.DeepseekV4Config())
    lines = ["| Devices | `--expert-parallel` | State | All-to-all | Gather | Reduce |", "|---" * 6 + "|"]
    for devices, group in ((8, 8), (16, 16), (32, 32), (64, 64), (128, 128), (256, 256), (256, 32)):
        lora, full = (estimate(sizes, devices, group, TOKENS, *way) for way in ((True, 2), (False, 4)))
        cells = (f"{lora[key] / 1e9:.1f} / {full[key] / 1e9:.1f}" for key in full if key != "kept")
        lines.append(f"| {devices} | {group} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(sizes_of(transformers.DeepseekV4Config()))
    print(table())
