"""Arguments that several commands share."""

import argparse
from pathlib import Path

from hmc_cli import options

Parser = argparse.ArgumentParser
ANY_MODEL = "a hub name or a folder, quantized or not, or an adapter"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _budget(text: str) -> str:
    try:
        options.parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def _shard_size(text: str) -> int:
    try:
        if size := options.parse_size(text):
            return size
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GB")


def add_base(parser: Parser, help: str = "for an adapter: its base model, if that has moved") -> None:
    parser.add_argument("--base", metavar="MODEL", help=help)


def add_backend(parser: Parser, help: str = "passed to patch_model") -> None:
    parser.add_argument("--backend", choices=("auto", *options.BACKENDS), default="auto", help=help)


def add_model(parser: Parser) -> None:
    """What `bench` and `profile` run, and on what."""
    add = parser.add_argument
    kinds = f"{ANY_MODEL}; or a built-in one with random weights: {', '.join(options.BUILT_IN)}"
    kinds += " (default: %(default)s)"
    add("model", metavar="MODEL", nargs="?", default=options.GRANITE, help=kinds)
    add_base(parser)
    add("--random-weights", action="store_true", help="load no weights; MODEL may then be a config.json")
    add("--dtype", choices=options.DTYPES, default="bfloat16", help="(default: bfloat16)")
    add("--device", help="(default: the accelerator if there is one, or else the CPU)")
    add_backend(parser)


def add_activations(parser: Parser) -> None:
    parser.add_argument(
        "--activations", choices=options.ACTIVATIONS, help="multiply integer and FP4 weights in integers"
    )


def add_quantization(parser: Parser) -> None:
    """What goes beside `--quantize`."""
    parser.add_argument("--format", choices=options.FORMATS, help="for --quantize (default: mxfp8)")
    add_activations(parser)


def add_max_resident(parser: Parser, help: str = options.MAX_RESIDENT_HELP) -> None:
    parser.add_argument("--max-resident", type=_budget, metavar="SIZE", help=help)


def add_writing(parser: Parser, shard_size: str) -> None:
    """Of `quantize` and `merge`."""
    add = parser.add_argument
    add("destination", metavar="DST", type=Path, help="a new or empty folder")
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
        help="vllm refuses what vLLM could not load, and writes MXFP8 in its layout and vllm-ascend's",
    )
    add(
        "--max-shard-size",
        type=_shard_size,
        default=shard_size,
        metavar="SIZE",
        help="it bounds the memory used (default: %(default)s)",
    )
