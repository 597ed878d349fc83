"""Time a model stock and patched, each in a process of its own."""

import argparse
import json
from pathlib import Path

from hmc_hf._bench import boundary, files, models, peers, present
from hmc_hf._bench.compare import STOCK_SIDES, compare, describe
from hmc_hf._bench.measure import Setup
from hmc_hf._bench.models import V4_MINI
from hmc_hf._bench.workloads import WORKLOADS
from hmc_hf._cli.arguments import add_model, add_quantization, format_to_quantize, placement, positive
from hmc_hf._versions import require

_WORKLOADS = (*WORKLOADS, boundary.NAME)
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add(
        "--workloads",
        nargs="+",
        choices=_WORKLOADS,
        metavar="NAME",
        help=f"any of {', '.join(_WORKLOADS)} (default: the first three, without train under --quantize)",
    )
    add("--tokens", nargs="+", type=positive, help=f"tokens in a step (default: 512, or 2048 for {V4_MINI})")
    add("--steps", type=positive, default=3, help="the fewest timed steps, after one to warm up (default: 3)")
    add(
        "--stock",
        nargs="+",
        choices=(*STOCK_SIDES, *peers.PEERS),
        default=list(STOCK_SIDES),
        help="what to compare with, of which the fastest is the baseline: stock's experts implementations "
        "(the default), stock under torch.compile, and stock with Liger-Kernel",
    )
    precision = parser.add_mutually_exclusive_group().add_argument
    precision(
        "--quantize",
        action="store_true",
        help="our side has frozen, packed weights; stock's stay as they are",
    )
    precision("--mxfp8", action="store_true", help="our side trains in MXFP8")
    add_quantization(parser)
    add("--json", type=Path, metavar="FILE", help="write every measurement here")
    add("--plot", type=Path, metavar="FILE", help=f"draw the speeds here ({', '.join(_PLOT_SUFFIXES)})")


def _check_outputs(args: argparse.Namespace) -> None:
    """Before minutes of measuring, not after."""
    for path in filter(None, (args.json, args.plot)):
        files.check_writable(path)
    if args.plot and args.plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot {args.plot} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if args.plot:
        require("--plot", "matplotlib")


def run(args: argparse.Namespace) -> int:
    workloads = args.workloads or ["train", "prefill", "decode"][args.quantize :]
    if args.quantize and (trained := [name for name in workloads if name.endswith("train")]):
        raise ValueError(f"--quantize freezes the weights, so {trained[0]} would not compare like with like")
    if set(args.stock) & set(peers.PEERS) and any(name.startswith("experts") for name in workloads):
        raise ValueError(f"{' and '.join(peers.PEERS)} run whole models: time the experts without them")
    format = format_to_quantize(args)
    _check_outputs(args)
    device, dtype = placement(args)
    built_in = args.model == V4_MINI
    models.check(args.model, dtype, args.random_weights or built_in, device.type)
    setup = Setup(
        args.model,
        args.dtype,
        str(device),
        args.backend,
        args.random_weights or built_in,
        args.steps,
        args.quantize,
        args.mxfp8,
        format=format,
        activations=args.activations,
    )
    report = describe(setup)
    report["results"] = []
    try:
        for record in compare(setup, workloads, args.tokens or [2048 if built_in else 512], args.stock):
            report["results"].append(record)
            if args.json:  # after each, so that an interrupted run keeps what it has
                files.publish(args.json, lambda path: path.write_text(json.dumps(report, indent=1) + "\n"))
    finally:
        if report["results"]:
            print(present.table(report))
    compared = [bool(record["speedup"]) for record in report["results"]]
    if args.plot and any(compared):
        files.publish(args.plot, lambda path: present.plot(report, path))
    return 0 if all(compared) else 1
