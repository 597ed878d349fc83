"""Time a model stock and patched, each in a process of its own."""

import argparse
import json
import sys

from hmc_cli.options import BUILT_IN, PLOT_SUFFIXES
from hmc_hf._bench import files, models, peers, present
from hmc_hf._bench.compare import compare, describe
from hmc_hf._bench.measure import Setup
from hmc_hf._cli.arguments import format_to_quantize, placement
from hmc_hf._versions import require


def _check_outputs(args: argparse.Namespace) -> None:
    """Before minutes of measuring, not after."""
    for path in filter(None, (args.json, args.plot)):
        files.check_writable(path)
    if args.plot and args.plot.suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"--plot {args.plot} must end in one of {', '.join(PLOT_SUFFIXES)}")
    if args.plot:
        require("--plot", "matplotlib")


def run(args: argparse.Namespace) -> int:
    _check_outputs(args)
    named, built_in = models.named_by(args.model, args.base), args.model in BUILT_IN
    is_packed = models.is_packed(named, args.random_weights or built_in)
    is_frozen = (args.quantize or is_packed) and not named.adapter
    workloads = args.workloads or ["train", "prefill", "decode"][is_frozen:]
    for name in workloads:
        if (is_frozen and name.endswith("train")) or (named.adapter and name.startswith("experts")):
            why = "--quantize freezes the weights" if args.quantize else "packed weights are frozen"
            why = "the adapter lies around the experts" if named.adapter else why
            raise ValueError(f"{why}, so {name} would not compare like with like")
    if set(args.stock) & set(peers.PEERS) and any(name.startswith("experts") for name in workloads):
        raise ValueError(f"{' and '.join(peers.PEERS)} run whole models: time the experts without them")
    format = format_to_quantize(args, may_be_quantized=is_packed)
    device, dtype = placement(args)
    models.check(named, dtype, args.random_weights or built_in, device.type)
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
        base=args.base,
    )
    if is_packed:
        print("The stock side runs these weights dequantized.", file=sys.stderr)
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
