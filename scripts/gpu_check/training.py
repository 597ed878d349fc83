"""A training step of a model with random weights, beside stock and its other peers."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from gpu_check.findings import Finding
from gpu_check.settings import Settings
from gpu_check.shapes import config_for, rows_for
from gpu_check.workers import WorkerError, results_of
from hmc_cli.options import STOCK_SIDES, V4_MINI
from hmc_hf._bench import peers
from hmc_hf._bench.compare import describe
from hmc_hf._bench.measure import PATCHED, Setup, measure
from hmc_kernels._core.dispatch import BACKENDS

#: The name of a part that trains a model's LoRA adapter ends so.
LORA = "-lora"
#: The least speed and the most activation memory, as multiples of stock's, and the least speed beside Liger.
SPEED_TARGETS = {"qwen3-moe": 1.6, f"qwen3-moe{LORA}": 1.6, "granite": 1.5, V4_MINI: 4.0}
MEMORY_TARGET, LIGER_TARGET = 0.5, 1.15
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
    if liger := sides.get(peers.LIGER, {}).get("seconds"):
        speed, judged = liger / ours["seconds"], timed and model.startswith("qwen3-moe")
        said = f"{speed:.2f}x" + f", target at least {LIGER_TARGET:g}x" * judged
        yield Finding(f"{model}, speed beside Liger-Kernel", said, speed >= LIGER_TARGET if judged else None)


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


def check(model: str, settings: Settings) -> Iterator[Finding]:
    rehearsal, folder = settings.rehearsal, settings.out / model
    config_for(model.removesuffix(LORA), rehearsal).save_pretrained(folder)
    backend, steps, tokens = ("triton", 1, 32) if rehearsal else ("auto", 10, settings.tokens)
    dtype = "float32" if rehearsal else "bfloat16"  # the interpreter gets Liger-Kernel's bfloat16 wrong
    setup = Setup(
        str(folder), dtype, settings.device, backend, True, steps, rows=rows_for(tokens), fused_loss=True
    )
    setup = replace(setup, lora_rank=16) if model.endswith(LORA) else replace(setup, loss_steps=4)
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
