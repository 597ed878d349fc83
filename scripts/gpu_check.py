"""Checks the Triton backend on this GPU: the self-check, the tests, and a training step against its peers."""

import argparse
import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import GraniteMoeConfig

from hmc_hf import _cli
from hmc_hf._bench import peers
from hmc_hf._bench.compare import STOCK_SIDES
from hmc_hf._bench.measure import PATCHED
from hmc_hf._bench.models import V4_MINI
from hmc_hf._cli.arguments import positive
from hmc_hf._table import format_table

ROOT = Path(__file__).resolve().parents[1]
STEPS = ("doctor", "tests", "granite", V4_MINI)
#: The least speed and the most activation memory, as multiples of stock's.
SPEED_TARGETS, MEMORY_TARGET = {"granite": 1.5, V4_MINI: 3.0}, 0.5
#: The shape of Granite 3.1 1B-A400M.
GRANITE = {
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
}


class Finding(NamedTuple):
    check: str
    result: str
    passed: bool | None = None  # None for a figure that has no target


def run_python(check: str, *arguments: str) -> list[Finding]:
    """In a process of its own, which gives the GPU's memory back."""
    status = subprocess.run([sys.executable, *arguments], cwd=ROOT, check=False).returncode
    return [Finding(check, f"exit status {status}", status == 0)]


def doctor(out: Path) -> list[Finding]:
    (report := out.absolute() / "doctor.txt").unlink(missing_ok=True)
    words = ["doctor", "--verify", "--output", str(report)]
    command = f"from hmc_hf._cli import main; raise SystemExit(main({words}))"
    return run_python("hmc-hf doctor --verify", "-c", command)


def tests(out: Path) -> list[Finding]:
    """Most of their time goes to compiling kernels for many small shapes, which cores can share."""
    workers = ["--numprocesses", "auto", "--maxprocesses", "8"] if importlib.util.find_spec("xdist") else []
    chosen = ["tests/gpu", "tests/kernels", "-k", "triton or (gpu and not test_compiling)"]
    return run_python(
        "tests", "-m", "pytest", "--quiet", *workers, *chosen, f"--junitxml={out / 'tests.xml'}"
    )


def judge(model: str, sides: dict[str, dict[str, Any]]) -> list[Finding]:
    """Stock is the faster of its two experts implementations, and the fastest peer is any side but ours."""
    findings = [
        Finding(f"{model}: {side}", f"did not run: {result['error']}", False if side == PATCHED else None)
        for side, result in sides.items()
        if "error" in result
    ]
    ours = sides[PATCHED]
    ranked = sorted((r["seconds"], side) for side, r in sides.items() if "seconds" in r and side != PATCHED)
    stock = next((side for _, side in ranked if side in STOCK_SIDES), None)
    if "error" in ours or stock is None:
        return [*findings, Finding(f"{model}: targets", "not measured: try fewer --tokens", False)]
    findings.append(Finding(f"{model}: backends", ", ".join(ours["backends"]), "triton" in ours["backends"]))
    findings += [Finding(f"{model}: fallback", reason, False) for reason in ours["fallbacks"]]
    for title, side in (("stock", stock), ("the fastest peer", ranked[0][1])):
        other, least, judged = sides[side], SPEED_TARGETS[model], title == "stock"
        speed, kept = other["seconds"] / ours["seconds"], ours["saved_mb"] / other["saved_mb"]
        for measure, ratio, target, met in (
            ("speed", speed, f"at least {least:g}x", speed >= least),
            ("activation memory", kept, f"at most {MEMORY_TARGET:g}x", kept <= MEMORY_TARGET),
            ("peak memory", ours["peak_mb"] / other["peak_mb"], None, None),
        ):
            said = f"{ratio:.2f}x {title} ({side})" + (f", target {target}" if judged and target else "")
            findings.append(Finding(f"{model}: {measure}", said, met if judged else None))
    return findings


def benchmark(model: str, tokens: int, device: str, out: Path) -> list[Finding]:
    name, report = model, out / f"{model}.json"
    if model == "granite":
        name = str(out / "granite")
        GraniteMoeConfig.from_dict(GRANITE).save_pretrained(name)
    report.unlink(missing_ok=True)  # an earlier run's
    options = ["--random-weights", "--workloads", "train", "--tokens", str(tokens), "--device", device]
    _cli.main(
        [
            "bench",
            name,
            *options,
            "--steps",
            "10",
            "--stock",
            *STOCK_SIDES,
            *peers.PEERS,
            "--json",
            str(report),
        ]
    )
    if not report.exists():
        return [Finding(f"{model}: targets", "not measured: the benchmark did not start", False)]
    return judge(model, json.loads(report.read_text())["results"][0]["sides"])


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=STEPS, default=STEPS, help="the steps to run (default: all)")
    add("--tokens", type=positive, default=8192, help="in a training step (default: %(default)s)")
    add("--device", default="cuda", help="of the benchmarks (default: %(default)s)")
    add(
        "--out",
        type=Path,
        default=ROOT / "build" / "gpu-check",
        help="for reports (default: build/gpu-check)",
    )
    args = parser.parse_args(arguments)
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA GPU: see docs/gpu.md for how to install")
    out = args.out.resolve()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write reports to {out} ({error.strerror}): name another folder with --out")
    findings: list[Finding] = []
    for step in args.only:
        print(f"== {step}", flush=True)
        if step in SPEED_TARGETS:
            findings += benchmark(step, args.tokens, args.device, out)
        else:
            findings += doctor(out) if step == "doctor" else tests(out)
    verdicts = {True: "ok", False: "FAILED", None: ""}
    rows = [(verdicts[passed], check, result.splitlines()[0]) for check, result, passed in findings]
    summary = format_table(("", "check", "result"), rows)
    (out / "summary.txt").write_text(summary + "\n")
    print(f"\n{summary}\n\nThe reports are in {out}.")
    return int(any(finding.passed is False for finding in findings))


if __name__ == "__main__":
    raise SystemExit(main())
