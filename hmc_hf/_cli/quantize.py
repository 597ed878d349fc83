"""Write a quantized copy of a checkpoint, a shard at a time."""

import argparse
import signal
import sys
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from hmc_hf._publish import check_vacant
from hmc_hf._quantized.convert import Conversion
from hmc_hf._quantized.recipes import FORMATS
from hmc_hf._versions import problem


def _with_unit(text: str) -> int:
    if found := problem("accelerate"):
        raise argparse.ArgumentTypeError(f"a size with a unit {found}")
    from accelerate.utils import convert_file_size_to_int

    return convert_file_size_to_int(text)


def _size(text: str) -> int:
    try:
        size = int(text) if text.isdecimal() else _with_unit(text)
    except ValueError:
        size = 0
    if size < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GB")
    return size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="a hub name or a folder")
    add("destination", metavar="DST", type=Path, help="a new or empty folder")
    add(
        "--format",
        choices=FORMATS,
        default="mxfp8",
        help="the others are saved as compressed-tensors (default: mxfp8)",
    )
    add(
        "--skip",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="more modules to leave unquantized",
    )
    add(
        "--layout",
        choices=("transformers", "vllm"),
        default="transformers",
        help="for mxfp8; vllm also serves vllm-ascend",
    )
    add(
        "--max-shard-size",
        type=_size,
        default=2 * 10**9,
        metavar="SIZE",
        help="it bounds the memory used (default: 2GB)",
    )


def run(args: argparse.Namespace) -> int:
    if Path(args.source).is_dir() and args.destination.resolve() == Path(args.source).resolve():
        raise ValueError("DST is SRC, which is never overwritten: name a new folder")
    check_vacant(args.destination)
    conversion = Conversion(args.source, args.skip, args.layout == "vllm", args.format)
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it cleans up
    try:
        with tqdm(total=conversion.source_bytes, desc="Quantizing", unit="B", unit_scale=True) as bar:
            written = conversion.write(args.destination, args.max_shard_size, bar.update)
            bar.update(bar.total - bar.n)  # the headers
    finally:
        signal.signal(signal.SIGTERM, previous)
    counts = Counter(conversion.recipe.formats.values()).items()
    print(
        f"Wrote {args.destination}: {written / 1e6:,.1f} MB of weights, "
        f"{written / conversion.source_bytes:.0%} of the source's, with "
        + " and ".join(f"{count} modules in {format.upper()}" for format, count in sorted(counts))
        + "."
    )
    if conversion.unloaded:
        print(f"Carried over unchanged: {conversion.unloaded}.")
    if conversion.left_out:
        print(f"Not copied, since they are folders or other weights: {', '.join(conversion.left_out)}.")
    print(
        "Open it with hmc_hf.from_pretrained"
        + (", or with transformers." if conversion.opens_in_stock else ".")
    )
    return 0
