"""Write a quantized copy of a checkpoint, a shard at a time."""

import argparse

from hmc_hf._cli.merge import merge
from hmc_hf._cli.writing import check_destination, write
from hmc_hf._loading import read_config
from hmc_hf._named import resolve
from hmc_hf._quantized import formats
from hmc_hf._quantized.convert import Conversion
from hmc_hf._quantized.rounding import Rounding
from hmc_hf._quantized.unquantized import Files


def run(args: argparse.Namespace) -> int:
    check_destination(args.destination, named := resolve(args.source, args.base))
    if named.adapter:
        return merge(named, args)
    if found := formats.detect(named.own, read_config(args.source)):
        raise ValueError(
            f"{args.source} is already quantized ({found.name}): start from the original weights"
        )
    conversion = Conversion(Rounding(Files(args.source), args.format, args.skip, args.layout == "vllm"))
    write(conversion, args, "Quantizing", conversion.summary)
    return 0
