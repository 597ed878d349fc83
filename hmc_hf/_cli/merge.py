"""Write an adapter and its base as one model, a shard at a time."""

import argparse

import torch

from hmc_hf._cli.writing import check_destination, progress, write
from hmc_hf._named import Named, resolve
from hmc_hf._quantized.convert import Conversion
from hmc_hf._quantized.rounding import Rounded, Rounding
from hmc_hf._quantized.unquantized import Checkpoint, Dequantized, Files
from hmc_hf._quantized.writing import Writing


def _refusal(format: str, is_packed: bool) -> ValueError:
    ways = ["name the original of this quantized base with --base"] * is_packed
    ways += ["write bfloat16, with hmc-hf merge and no --format"]
    ways += ["choose --format int8"] * format.endswith("4")
    return ValueError(
        f"rounding to {format} would undo too much of the fine-tune, so nothing is written: "
        f"{'; '.join(ways)}; or keep the adapter attached, which every command takes as a model"
    )


def merge(named: Named, args: argparse.Namespace) -> int:
    from hmc_hf._merge import survival  # it needs peft, which `resolve` has checked
    from hmc_hf._merge.merged import Cast, Merged

    assert named.adapter is not None
    files, quantizes = Files(named.weights), args.format != "bfloat16"
    base: Checkpoint = Dequantized(files) if files.format else files
    if named.format and not files.format:
        if quantizes or args.base:
            print(f"The adapter was trained on {named.format}, and goes into the original weights.")
        else:
            print(f"The adapter was trained on {named.format}, and goes into those rounded weights.")
            base = Rounded(Cast(base, getattr(torch, named.dtype)) if named.dtype else base, named.format)
    merged = Merged(base, named.adapter)
    if not quantizes:
        write(Writing(Cast(merged, torch.bfloat16)), args, "Merging", "in bfloat16")
        return 0
    conversion = Conversion(rounding := Rounding(merged, args.format, args.skip, args.layout == "vllm"))
    with progress(
        "Measuring", sum(merged.entries[key].nbytes for key in survival.keys(merged, rounding))
    ) as bar:
        share = survival.share(merged, rounding, bar.update)
    if share is None:
        print("The adapter changes no weight that is quantized.")
    else:
        print(
            f"{share:.1%} of the update survives in {args.format}, and {survival.LEAST_SHARE:.0%} must.",
            flush=True,
        )
        if share < survival.LEAST_SHARE:
            raise _refusal(args.format, files.format is not None)
    write(conversion, args, "Merging", conversion.summary)
    return 0


def run(args: argparse.Namespace) -> int:
    if args.format == "bfloat16" and args.skip:
        raise ValueError("--skip needs a --format that quantizes")
    if (named := resolve(args.source, args.base)).adapter is None:
        raise ValueError(
            f"{args.source} is no adapter, which has an adapter_config.json and no config.json: name the "
            "folder that finetune or PEFT wrote"
        )
    check_destination(args.destination, named)
    return merge(named, args)
