"""Trains the indexer of a small DeepSeek-V4, and shows how much of the dense attention its picks cover.

The model first learns some of Python's manual, a byte at a time, with dense attention. Then it is frozen, its
budget is cut, and its indexer, which is still random, gets a dense warm-up and then sparse training.
"""

import argparse
import copy
from collections.abc import Iterable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import hmc_hf

TOKENS, BATCH, BUDGET = 256, 8, 8  # the budget is in entries, of which a sequence has 64


def small_model() -> Any:
    config = transformers.DeepseekV4Config(
        vocab_size=256,
        hidden_size=96,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "compressed_sparse_attention"],
        mlp_layer_types=["moe", "moe"],
        n_routed_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=96,
        num_attention_heads=4,
        head_dim=32,
        partial_rotary_factor=0.5,
        q_lora_rank=48,
        o_groups=2,
        o_lora_rank=48,
        index_n_heads=8,
        index_head_dim=32,
        index_topk=TOKENS,
        sliding_window=4,
        use_cache=False,
    )
    return transformers.DeepseekV4ForCausalLM(config)


def indexer_of(model: Any) -> Any:
    return model.model.layers[1].self_attn.compressor.indexer


def batch(text: Tensor, size: int = BATCH) -> Tensor:
    return text[torch.randint(len(text) - TOKENS, (size, 1)) + torch.arange(TOKENS)]


def train(model: Any, parameters: Iterable[Tensor], text: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(parameters, lr=3e-3)
    for _ in range(steps):
        ids = batch(text)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def dense_attention(model: Any, ids: Tensor) -> Tensor:
    """Stock's weights on the compressed entries, summed over the heads, [B, S, entries]."""
    stock = hmc_hf.unpatch_model(copy.deepcopy(model))
    return stock(ids, output_attentions=True).attentions[1].sum(1)[..., TOKENS:]


def evaluate(model: Any, ids: Tensor, dense: Tensor) -> dict[str, float]:
    picks: list[Tensor] = []
    with indexer_of(model).register_forward_hook(lambda module, args, out: picks.append(out)):
        output = hmc_hf.patch_model(model, train_indexer="dense")(ids, labels=ids)
    covered = (dense.gather(2, picks[0].clamp(min=0)) * (picks[0] >= 0)).sum() / dense.sum()
    loss = output.indexer_loss.item()
    return {"indexer loss": loss, "covered": covered.item(), "language loss": output.loss.item() - loss}


def run(language_steps: int, indexer_steps: int) -> dict[str, dict[str, float]]:
    torch.manual_seed(0)
    text = torch.tensor(list("\n".join(topics[key] for key in sorted(topics)).encode()))
    text, held_out = text[: -len(text) // 10], batch(text[-len(text) // 10 :], 16)
    model = hmc_hf.patch_model(small_model())
    train(model, model.parameters(), text, language_steps)
    dense, indexer = (
        dense_attention(model, held_out),
        indexer_of(model.requires_grad_(False)).requires_grad_(),
    )
    indexer.index_topk = BUDGET
    results = {"untrained": evaluate(model, held_out, dense)}
    for mode in ("dense", "sparse"):
        train(hmc_hf.patch_model(model, train_indexer=mode), indexer.parameters(), text, indexer_steps)
        results[f"after {mode}"] = evaluate(model, held_out, dense)
    results["best picks"] = {"covered": (dense.topk(BUDGET).values.sum() / dense.sum()).item()}
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--language-steps", type=int, default=300)
    parser.add_argument("--indexer-steps", type=int, default=100)
    for stage, figures in run(**vars(parser.parse_args())).items():
        print(f"{stage:13}", ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))
