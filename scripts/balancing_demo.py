"""Trains a small random GLM-4 MoE whose load is skewed, with and without bias updates, and draws the load."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from matplotlib.figure import Figure
from torch import Tensor

import hmc_hf

STEPS, RATE, EXPERTS = 200, 0.002, 16
PLOT = Path(__file__).parents[1] / "docs/balancing.png"
TEXT = torch.tensor(list("\n".join(topics[key] for key in sorted(topics)).encode()))
ROWS = TEXT[: len(TEXT) // 128 * 128].view(-1, 128)


def skewed_model() -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2, "moe_intermediate_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    experts = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "first_k_dense_replace": 0}
    config = transformers.AutoConfig.for_model("glm4_moe", **sizes, **heads, **experts)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for layer in model.model.layers:
        layer.mlp.gate.e_score_correction_bias.copy_(torch.linspace(0.3, 0, EXPERTS))
    return hmc_hf.patch_model(model)


class Loads(transformers.TrainerCallback):
    """After each step: the first layer's load on some rows that do not train, as multiples of the mean."""

    def __init__(self) -> None:
        self.by_step: list[Tensor] = []

    @torch.no_grad()
    def on_step_end(self, *args: object, model: Any, **kwargs: object) -> None:
        with hmc_hf.record_routing(model) as record:
            model(ROWS[::200], use_cache=False)
        load = torch.cat(record.experts)[:, 0].flatten().bincount(minlength=EXPERTS).float()
        self.by_step.append(load / load.mean())


def train(balances: bool) -> Tensor:
    model, loads = skewed_model(), Loads()
    rows = [{"input_ids": row, "labels": row} for number, row in enumerate(ROWS) if number % 200]
    callbacks = [hmc_hf.RouterBiasCallback(model, RATE)] if balances else []
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder, max_steps=STEPS, learning_rate=3e-4, save_strategy="no", use_cpu=True, disable_tqdm=True
        )
        transformers.Trainer(model, args, train_dataset=rows, callbacks=[*callbacks, loads]).train()
    return torch.stack(loads.by_step)


def main() -> None:
    figure = Figure(figsize=(9.5, 3.4), layout="constrained")
    curve, bars = figure.subplots(1, 2)
    for shift, label in ((-0.2, "no updates"), (0.2, f"update rate {RATE}")):
        loads = train(balances=shift > 0)
        curve.plot(range(1, STEPS + 1), loads.amax(1), label=label)
        bars.bar(torch.arange(EXPERTS) + shift, loads[-1], 0.4)
        print(f"{label}: the busiest expert ends at {loads[-1].max():.2f} times the mean")
    curve.set(title="The busiest expert's load", xlabel="step", ylabel="times the mean", ylim=(0, None))
    bars.set(title=f"Each expert's load after {STEPS} steps", xlabel="expert", xticks=range(0, EXPERTS, 3))
    for axes in (curve, bars):
        axes.axhline(1, color="gray", linewidth=0.8, linestyle="--")
    curve.legend()
    figure.savefig(PLOT, dpi=100)


if __name__ == "__main__":
    main()
