"""What `quantize` and `merge` share."""

import argparse
import signal
import sys
from pathlib import Path

from tqdm import tqdm

from hmc_hf._named import Named
from hmc_hf._publish import check_vacant
from hmc_hf._quantized.writing import Writing


def check_destination(folder: Path, named: Named) -> None:
    for name in {named.weights, named.own.name}:
        if Path(name).is_dir() and folder.resolve() == Path(name).resolve():
            what = "SRC" if named.adapter is None else name
            raise ValueError(f"DST is {what}, which is never overwritten: name a new folder")
    check_vacant(folder)


def progress(doing: str, total: int) -> tqdm:
    return tqdm(total=total, desc=doing, unit="B", unit_scale=True)


def write(writing: Writing, args: argparse.Namespace, doing: str, summary: str) -> None:
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it cleans up
    try:
        with progress(doing, writing.source_bytes) as bar:
            written = writing.write(args.destination, args.max_shard_size, bar.update)
    finally:
        signal.signal(signal.SIGTERM, previous)
    share = f", {written / writing.source_bytes:.0%} of the source's," * (written != writing.source_bytes)
    print(f"Wrote {args.destination}: {written / 1e6:,.1f} MB of weights{share} {summary}.")
    if writing.unloaded:
        print(f"Carried over unchanged: {writing.unloaded}.")
    if left_out := writing.checkpoint.left_out:
        print(f"Not copied, since they are folders or other weights: {', '.join(left_out)}.")
    for remark in writing.remarks:
        print(remark)
    with_transformers = "transformers" if writing.opens_in_stock else "transformers after import hmc_hf"
    print(f"Open it with hmc_hf.from_pretrained, or with {with_transformers}.")
