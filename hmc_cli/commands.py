"""Each command's arguments. A function's docstring is the command's help."""

import argparse
from pathlib import Path

from hmc_cli import options
from hmc_cli.arguments import (
    ANY_MODEL,
    Parser,
    add_activations,
    add_backend,
    add_base,
    add_max_resident,
    add_model,
    add_quantization,
    add_writing,
    positive,
)

_ORIGINAL = "the adapter's base model if that has moved, or the original of a quantized one"


def doctor(parser: Parser) -> None:
    """Show the backends and instruction sets that run here, and why any other does not."""
    parser.epilog = f"HMC_CPU_ISA caps the CPU build: {', '.join(options.BUILDS)}."
    parser.add_argument(
        "--verify", action="store_true", help="check and time every operator, and write a report to send us"
    )
    checks = parser.add_argument_group("with --verify")
    checks.add_argument("--output", type=Path, help="a new file (default: hmc-hf-report-TIME.txt)")
    checks.add_argument("--device", help="default: the accelerator, or else the CPU")
    checks.add_argument("--backend", choices=["auto", *options.BACKENDS], help="default: auto")
    checks.add_argument(
        "--tokens", type=int, help=f"in each call, at least 32 (default: {options.VERIFIED_TOKENS})"
    )


def inspect(parser: Parser) -> None:
    """Say whether a model will run here, how fast, and what patch_model would do. It loads no weights."""
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"{ANY_MODEL}; or a config.json")
    add_base(parser)
    add("--tokens", type=positive, default=1024, help="in a prompt, and in a step of LoRA (default: 1024)")
    add("--lora-r", type=positive, default=16, metavar="RANK", help="(default: 16)")
    add_max_resident(parser, "the budget to estimate for (default: auto)")


def quantize(parser: Parser) -> None:
    """Write a quantized copy of a checkpoint, a shard at a time."""
    parser.add_argument("source", metavar="SRC", help="a hub name or a folder, or an adapter to merge")
    add_base(parser, _ORIGINAL)
    parser.add_argument(
        "--format",
        choices=options.FORMATS,
        default="mxfp8",
        help="the others are saved as compressed-tensors (default: mxfp8)",
    )
    add_writing(parser, "2GB")


def merge(parser: Parser) -> None:
    """Write an adapter and its base as one model, a shard at a time."""
    parser.add_argument("source", metavar="ADAPTER", help="a LoRA adapter's folder or hub name")
    add_base(parser, _ORIGINAL)
    parser.add_argument(
        "--format", choices=("bfloat16", *options.FORMATS), default="bfloat16", help="(default: bfloat16)"
    )
    add_writing(parser, "1GB")


def finetune(parser: Parser) -> None:
    """Fine-tune a model, on one device or under accelerate launch."""


def run(parser: Parser) -> None:
    """Run any Python program with our checkpoints loadable, and each MoE model patched as it loads."""
    add = parser.add_argument
    for name in (
        "gates",
        "experts",
        "hyper-connections",
        "attention",
        "linear-attention",
        "dense",
        "decoding",
    ):
        add(f"--{name}", action=argparse.BooleanOptionalAction, default=True, help="(default: patched)")
    add("--fused-loss", action="store_true", help="in training, never hold all the logits")
    add("--mxfp8", action="store_true", help="train in MXFP8")
    add("--mxfp8-skip", action="append", default=[], metavar="NAME", help="a module to keep out of that")
    add_backend(parser)
    add("--strict", action="store_true", help="fail if anything asked for would stay stock")
    add("--train-indexer", choices=options.INDEXER_MODES, help="add the indexers' loss")
    add("--indexer-loss-coef", type=float, default=1.0, metavar="X", help="its weight (default: 1)")
    add_activations(parser)
    add_max_resident(parser)
    add("program", metavar="COMMAND", help="a console script, a .py file, or any other program")
    add("words", metavar="...", nargs=argparse.REMAINDER, help="its arguments").required = False


def generate(parser: Parser) -> None:
    """Stream a model's answer, hold a conversation, or answer a file of prompts."""
    add = parser.add_argument
    add("model", metavar="MODEL", help=ANY_MODEL)
    add_base(parser)
    add("--prompt", help="the question, or - to read it from standard input")
    add(
        "--chat", action="store_true", help="hold a conversation, with a line of standard input for each turn"
    )
    add("--input", metavar="FILE", help="prompts, in any file that finetune reads")
    add("--output", type=Path, metavar="FILE", help="for --input: a new JSON Lines file")
    add("--batch-size", type=positive, metavar="N", help="for --input (default: 8)")
    add("--system", metavar="TEXT", help="the system message, where a conversation has none")
    add("--raw", action="store_true", help="continue the prompt as text, without the chat template")
    add("--chat-template", type=Path, metavar="FILE", help="a Jinja file, in place of the tokenizer's")
    add("--max-new-tokens", type=positive, default=256, metavar="N", help="(default: 256)")
    add = parser.add_argument_group(
        "sampling", "With none of the first four, it takes the likeliest token."
    ).add_argument
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest")
    add("--top-k", type=int, metavar="K", help="choose among this many; 0 is all")
    add("--top-p", type=float, metavar="P", help="among the fewest that have this probability")
    add("--min-p", type=float, metavar="P", help="among those with this share of the likeliest's")
    add("--repetition-penalty", type=float, metavar="X", help="1 is none")
    add("--seed", type=int, metavar="N", help="(default: another each time)")
    add = parser.add_argument
    add("--quantize", action="store_true", help="quantize the weights after loading them")
    add_quantization(parser)
    add("--dtype", choices=("auto", *options.DTYPES), default="auto", help="(default: the checkpoint's)")
    add_max_resident(parser)
    add("--device-map", metavar="MAP", help="a device, or auto (default: the accelerator if there is one)")
    add("--offload-folder", metavar="DIR", help="for weights that --device-map auto has no room for")


def bench(parser: Parser) -> None:
    """Time a model stock and patched, each in a process of its own."""
    add_model(parser)
    add = parser.add_argument
    add(
        "--workloads",
        nargs="+",
        choices=options.WORKLOADS,
        metavar="NAME",
        help=f"any of {', '.join(options.WORKLOADS)} "
        "(default: the first three, without train for packed weights)",
    )
    add(
        "--tokens",
        nargs="+",
        type=positive,
        help="tokens in a step (default: 512, or 2048 for a built-in model)",
    )
    add("--steps", type=positive, default=3, help="the fewest timed steps, after one to warm up (default: 3)")
    add(
        "--stock",
        nargs="+",
        choices=(*options.STOCK_SIDES, *options.PEERS),
        default=list(options.STOCK_SIDES),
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
    add(
        "--plot", type=Path, metavar="FILE", help=f"draw the speeds here ({', '.join(options.PLOT_SUFFIXES)})"
    )


def profile(parser: Parser) -> None:
    """Profile a step of a patched model: a table by stage, a Chrome trace, and the experts' load."""
    add_model(parser)
    add = parser.add_argument
    add("--output-dir", type=Path, required=True, metavar="FOLDER", help="where the three files go")
    add(
        "--workload",
        choices=("train", "prefill", "decode"),
        help="(default: train, or prefill for packed weights without an adapter)",
    )
    add("--tokens", type=positive, help="tokens in a step (default: 512, or 2048 for a built-in model)")
    add("--steps", type=positive, default=1, help="profiled steps, after one to warm up (default: 1)")
    precision = parser.add_mutually_exclusive_group().add_argument
    precision("--quantize", action="store_true", help="quantize and freeze the weights")
    precision("--mxfp8", action="store_true", help="train in MXFP8")
    add_quantization(parser)
    add_max_resident(parser)
    add(
        "--max-records",
        type=positive,
        default=options.MAX_RECORDS,
        metavar="N",
        help="the room in each worker's buffer (default: %(default)s)",
    )


def replay(parser: Parser) -> None:
    """Run dumped kernel calls again, and compare each output with the reference's."""
    parser.add_argument("dumps", metavar="DUMP", nargs="+", type=Path, help="an L0 dump, or a folder of them")
    add_backend(parser, "default: the device's")
    parser.add_argument("--device", help="such as cuda:1 or npu; default: the backend's, or else cpu")
    parser.epilog = (
        f"The exit status is {options.AGREES} if all agrees with the reference, {options.DIFFERS} if a "
        f"recorded or replayed output does not, and otherwise {options.FAILED} if a dump could not be "
        "replayed on that backend."
    )


COMMANDS = (doctor, inspect, quantize, generate, finetune, merge, run, bench, profile, replay)
