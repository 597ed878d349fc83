"""Measures what MXFP8 costs and saves on a real model: perplexity, the loss in fine-tuning, and bytes.

The text is Python's own manual. Each measurement runs in a process of its own.
"""

import argparse
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import hmc_hf
from hmc_cli.options import GRANITE
from hmc_hf._bench import models
from hmc_hf._cli import main as command
from hmc_kernels import mxfp8_quantize

TOKENS = 512


def load(name: str) -> tuple[Any, torch.Tensor]:
    """The model, and the text as shuffled sequences."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, text = models.load(name, torch.bfloat16, random_weights=False)
    sequences = text[: len(text) // TOKENS * TOKENS].view(-1, 1, TOKENS)
    return model, sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))]


@torch.no_grad()
def mean_loss(model: Any, sequences: torch.Tensor) -> float:
    return statistics.mean(float(model.eval()(ids, labels=ids, use_cache=False).loss) for ids in sequences)


def perplexity(name: str, quantized: bool) -> float:
    model, sequences = load(name)
    hmc_hf.patch_model(hmc_hf.quantize_model(model) if quantized else model)
    return math.exp(mean_loss(model, sequences[-32:]))


def fine_tune(name: str, mxfp8: bool, steps: int) -> tuple[list[float], float, float]:
    """Each step's loss, and the loss on unseen text in bfloat16, before and after."""
    model, sequences = load(name)
    before = mean_loss(hmc_hf.patch_model(model), sequences[-8:])
    hmc_hf.patch_model(model, mxfp8=mxfp8).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True), []
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 3e-5 * min((step + 1) / 5, 1) * (1 - step / steps)
        ids = sequences[step % (len(sequences) - 8)]
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, before, mean_loss(hmc_hf.patch_model(model), sequences[-8:])


def memory(folder: str) -> tuple[int, int]:
    """Bytes of weights, and what loading and reading them all adds to the process at its peak. Linux only."""

    def status(field: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))

    with torch.device("meta"):  # the model's code is imported first
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    before = status("VmRSS")
    model = hmc_hf.from_pretrained(folder)
    for weight in model.parameters():  # a file's pages count only once they are read
        weight.detach().flatten().view(torch.uint8)[::4096].sum()
    return sum(weight.nbytes for weight in model.parameters()), status("VmHWM") - before


def quantizing_seconds() -> dict[str, float]:
    sys.path.append(str(Path(sys.prefix) / "peers"))
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    x = torch.randn(8192, 8192, dtype=torch.bfloat16)
    sides: dict[str, Callable[[], object]] = {"hmc_hf": lambda: mxfp8_quantize(x)}
    for mode in (ScaleCalculationMode.RCEIL, ScaleCalculationMode.FLOOR):
        sides[f"torchao {mode.name}"] = lambda mode=mode: to_mx(x, torch.float8_e4m3fn, 32, mode)  # type: ignore[misc]
    times: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(5):
        for side, run in sides.items():
            start = time.perf_counter()
            run()
            times[side].append(time.perf_counter() - start)
    return {side: statistics.median(seconds) for side, seconds in times.items()}


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def plot(curves: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for (name, losses), style in zip(curves.items(), ("-", "--"), strict=True):
        axes.plot(range(1, len(losses) + 1), losses, style, label=name)
    axes.set(xlabel=f"step of {TOKENS} new tokens", ylabel="training loss")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parts = ("speed", "bytes", "perplexity", "training")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--plot", type=Path, help="draw the two loss curves here")
    args = parser.parse_args()
    if "speed" in args.parts:
        seconds = apart(quantizing_seconds)
        for side, taken in seconds.items():
            print(
                f"8192 x 8192, row-wise, {side}: {1e3 * taken:.0f} ms, {taken / seconds['hmc_hf']:.1f} times "
                "ours"
            )
    if "bytes" in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            command(["quantize", args.model, folder])
            (held, peak), (plain, _) = apart(memory, folder), apart(memory, args.model)
        print(
            f"loaded: {held / 1e6:,.0f} MB, {held / plain:.1%} of the source's; the peak adds "
            f"{peak / held - 1:.1%}"
        )
    if "perplexity" in args.parts:
        plain, packed = (apart(perplexity, args.model, quantized) for quantized in (False, True))
        print(f"perplexity: {plain:.4f} in bfloat16, {packed:.4f} quantized ({packed / plain - 1:+.2%})")
    if "training" in args.parts:
        runs = {
            name: apart(fine_tune, args.model, name == "MXFP8", args.steps) for name in ("bfloat16", "MXFP8")
        }
        for name, (losses, before, after) in runs.items():
            last = statistics.mean(losses[-10:])
            print(
                f"{name}: last loss {losses[-1]:.4f}, mean of the last ten {last:.4f}, unseen text "
                f"{before:.4f} to {after:.4f}"
            )
        if args.plot:
            plot({name: losses for name, (losses, *_) in runs.items()}, args.plot)


if __name__ == "__main__":
    main()
