"""Launches, bytes and waits of a training step, stock beside ours. It needs no GPU, and gives no speed."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
import transformers

from gpu_check.findings import Finding
from gpu_check.settings import Settings
from gpu_check.shapes import config_for, rows_for
from gpu_check.stand_in import Counts, counting
from hmc_cli.options import V4_MINI
from hmc_hf import patch_model

#: The most bytes, as a share of stock's.
BYTES_TARGET = 0.5


class Cost(NamedTuple):
    launches: float
    bytes: float
    waits: float

    def __str__(self) -> str:
        return f"{self.launches:,.0f} launches, {self.bytes / 1e9:.2f} GB, {self.waits:g} waits"


def count_step(model: str, layers: int, tokens: int, patched: bool) -> Counts:
    """Forward and backward of all weights, in bfloat16. Stock has `grouped_mm` experts."""
    config = config_for(model, layers=layers)
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.zeros(rows_for(tokens), tokens // rows_for(tokens), dtype=torch.int64)
    if patched:
        patch_model(built, fused_loss=True)
    with counting() as counts, counts, warnings.catch_warnings(action="error" if patched else "ignore"):
        built(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return counts


def _costs(model: str, layers: int, tokens: int, patched: bool) -> dict[str, Cost]:
    """A layer is the mean of this many. The loss comes with the embedding and the last norm."""
    one, more = (
        Cost(found.launches.total(), found.bytes.total(), len(found.waits))
        for found in (count_step(model, count, tokens, patched) for count in (layers, 2 * layers))
    )
    layer = Cost(*((large - small) / layers for small, large in zip(one, more, strict=True)))
    loss = Cost(*(whole - layers * each for whole, each in zip(one, layer, strict=True)))
    return {"a layer": layer, "the loss": loss, "both": Cost(*map(sum, zip(layer, loss, strict=True)))}


def check(settings: Settings) -> Iterator[Finding]:
    for model, layers in (("qwen3-moe", 1), ("granite", 1), (V4_MINI, 4)):
        stock, ours = (_costs(model, layers, settings.tokens, patched) for patched in (False, True))
        for part, own in ours.items():
            share = own.bytes / stock[part].bytes
            said = (
                f"stock {stock[part]}; ours {own}; {share:.2f}x the bytes, target at most {BYTES_TARGET:g}x"
            )
            yield Finding(f"{model}, {part}", said, share <= BYTES_TARGET and own.waits <= stock[part].waits)
