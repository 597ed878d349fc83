"""A training step of a model with random weights, beside stock and its other peers."""

import json
import math
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from gpu_check.findings import Finding
from gpu_check.settings import Settings
from gpu_check.workers import WorkerError, results_of
from hmc_cli.options import STOCK_SIDES, V4_MINI
from hmc_hf._bench import peers
from hmc_hf._bench.compare import describe
from hmc_hf._bench.measure import PATCHED, Setup, measure
from hmc_hf._bench.models import config_of
from hmc_kernels._core.dispatch import BACKENDS

SHAPES: dict[str, dict[str, Any]] = {
    # 8 of the 48 layers of Qwen3-30B-A3B.
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "max_position_embeddings": 40960,
    },
    V4_MINI: config_of(V4_MINI).to_diff_dict(),
    # Granite 3.1 1B-A400M.
    "granite": {
        "model_type": "granitemoe",
        "vocab_size": 49155,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    },
}
#: A rehearsal's models have at most these.
_SMALL = {
    **{"vocab_size": 256, "hidden_size": 128, "intermediate_size": 32, "moe_intermediate_size": 32},
    **{"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2},
    **{"num_hidden_layers": 2, "head_dim": 64, "index_topk": 8},
}
#: The least speed and the most activation memory, as multiples of stock's.
SPEED_TARGETS, MEMORY_TARGET = {"granite": 1.5, V4_MINI: 3.0}, 0.5
#: How far a loss may be from stock's, as a share of it, and how far the fall from the first to the last.
LOSS_TOLERANCE, FALL_TOLERANCE = 0.01, 0.1
#: The most telling first. Eager experts and torch.compile can take minutes.
SIDES = (PATCHED, STOCK_SIDES[0], peers.LIGER, STOCK_SIDES[1], peers.COMPILED)


def compare_losses(model: str, side: str, losses: list[float], stock: list[float]) -> Finding:
    """Only the experts learn, so the fall shows their gradients. Only our own losses can fail the check."""
    fall, stock_fall = losses[0] - losses[-1], stock[0] - stock[-1]
    near = all(abs(own - other) <= LOSS_TOLERANCE * other for own, other in zip(losses, stock, strict=True))
    alike = near and abs(fall - stock_fall) < FALL_TOLERANCE * stock_fall
    said = " against stock's ".join(", ".join(f"{loss:.4f}" for loss in each) for each in (losses, stock))
    return Finding(
        f"{model}, losses of {side}", said + ": they differ" * (not alike), alike if side == PATCHED else None
    )


def judge(model: str, sides: dict[str, dict[str, Any]], timed: bool = True) -> Iterator[Finding]:
    """Stock is the faster of its two experts implementations, and the fastest peer is any side but ours."""
    ours = sides[PATCHED]
    ranked = sorted((r["seconds"], side) for side, r in sides.items() if "seconds" in r and side != PATCHED)
    stock = next((side for _, side in ranked if side in STOCK_SIDES), None)
    if "error" in ours or stock is None:
        yield Finding(f"{model}, targets", "not measured: try fewer --tokens", False)
        return
    for title, side in (("stock", stock), ("the fastest peer", ranked[0][1])):
        other, least = sides[side], SPEED_TARGETS.get(model, math.nan)
        judged = title == "stock" and timed and model in SPEED_TARGETS
        speed, kept = other["seconds"] / ours["seconds"], ours["saved_mb"] / other["saved_mb"]
        for what, ratio, target, met in (
            ("speed", speed, f"at least {least:g}x", speed >= least),
            ("activation memory", kept, f"at most {MEMORY_TARGET:g}x", kept <= MEMORY_TARGET),
            ("peak memory", ours["peak_mb"] / other["peak_mb"], None, None),
        ):
            said = f"{ratio:.2f}x {title} ({side})" + (f", target {target}" if judged and target else "")
            yield Finding(f"{model}, {what}", said, met if judged else None)


def _report_side(model: str, side: str, sides: dict[str, dict[str, Any]]) -> Iterator[Finding]:
    """What is known once this side has run."""
    result = sides[side]
    if "error" in result:
        yield Finding(
            f"{model}, {side}", f"did not run: {result['error']}", False if side == PATCHED else None
        )
        return
    memory = f"keeps {result['saved_mb']:,.0f} MB, peak {result['peak_mb']:,.0f} MB"
    yield Finding(f"{model}, {side}", f"{1e3 * result['seconds']:,.1f} ms, {memory}")
    if side == PATCHED:
        yield Finding(f"{model}, backends", ", ".join(result["backends"]), "triton" in result["backends"])
        yield from (Finding(f"{model}, fallback", reason, False) for reason in result["fallbacks"])
    ran = [name for name in sides if "losses" in sides[name]]
    if stock := next((name for name in ran if name in STOCK_SIDES), None):
        for other in (name for name in (ran if side == stock else [side]) if name != stock):
            yield compare_losses(model, other, sides[other]["losses"], sides[stock]["losses"])


def _measure(*args: Any) -> Iterator[dict[str, Any]]:
    # Loading the backend mends the interpreter, for Liger-Kernel too.
    BACKENDS["triton"].unsupported_reason("cpu", torch.float32)
    yield measure(*args)


def _config(model: str, small: bool) -> Any:
    shape = dict(SHAPES[model])
    if small:
        shape |= {name: min(shape[name], most) for name, most in _SMALL.items() if shape.get(name)}
        shape |= {name: shape[name][:2] for name in ("layer_types", "mlp_layer_types") if name in shape}
    return transformers.CONFIG_MAPPING[shape["model_type"]].from_dict(shape)


def check(model: str, settings: Settings) -> Iterator[Finding]:
    rehearsal, folder = settings.rehearsal, settings.out / model
    _config(model, rehearsal).save_pretrained(folder)
    backend, steps, tokens = ("triton", 1, 32) if rehearsal else ("auto", 10, settings.tokens)
    dtype = "float32" if rehearsal else "bfloat16"  # the interpreter gets Liger-Kernel's bfloat16 wrong
    setup = Setup(str(folder), dtype, settings.device, backend, True, steps, loss_steps=4)
    sides: dict[str, dict[str, Any]] = {}
    report = describe(setup) | {"results": [{"workload": "train", "tokens": tokens, "sides": sides}]}
    for side in SIDES:
        rival = min(
            (r.get("seconds", math.inf) for name, r in sides.items() if name != PATCHED), default=math.inf
        )
        try:
            (sides[side],) = results_of(
                _measure, setup, "train", tokens, side, rival, deadline=settings.deadline
            )
        except WorkerError as error:
            sides[side] = {"error": str(error)}
        (settings.out / f"{model}.json").write_text(json.dumps(report, indent=1) + "\n")
        yield from _report_side(model, side, sides)
    yield from judge(model, sides, timed=not rehearsal)
