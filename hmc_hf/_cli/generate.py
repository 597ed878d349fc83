"""Stream a model's answer, and print its speed."""

import argparse
import math
import sys
import time
from typing import Any

import torch
import transformers

from hmc_hf import _machine, from_pretrained, quantize_model
from hmc_hf._cli.arguments import positive
from hmc_hf._from_pretrained import with_adapter
from hmc_hf._loading import adapter_base, read_config, read_tokenizer
from hmc_hf._quantized.files import Source

_PROMPT = "Explain in a few sentences what a mixture-of-experts model is."


class _TimedStreamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # of the prompt, and then of each token

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder, quantized or not, or an adapter")
    add("--prompt", default=_PROMPT, help="the question, or - to read it from standard input")
    add("--max-new-tokens", type=positive, default=256, metavar="N", help="(default: 256)")
    add("--temperature", type=float, default=0.0, help="0, the default, always takes the likeliest token")
    add("--raw", action="store_true", help="continue the prompt as text, without the chat template")
    add("--quantize", action="store_true", help="quantize the weights to MXFP8 after loading them")
    add(
        "--dtype",
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="(default: the checkpoint's)",
    )
    add("--device-map", metavar="MAP", help="a device, or auto (default: the accelerator if there is one)")
    add("--offload-folder", metavar="DIR", help="for weights that --device-map auto has no room for")


def _encode(tokenizer: Any, prompt: str, raw: bool) -> Any:
    if raw or not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.temperature < math.inf:
        raise ValueError(f"--temperature must be finite and not negative, not {args.temperature}")
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    base = adapter_base(args.model)
    read_config(base or args.model)  # its errors are clearer than a tokenizer's
    has_own = base is None or Source(args.model, {}).find("tokenizer_config.json")
    tokenizer = read_tokenizer(args.model if has_own else str(base))
    inputs = _encode(tokenizer, prompt, args.raw)
    placement = {
        "device_map": args.device_map or _machine.accelerator(),
        "offload_folder": args.offload_folder,
    }
    model = from_pretrained(base or args.model, dtype=args.dtype, trust_remote_code=False, **placement)
    if args.quantize:
        quantize_model(model)
    if base is not None:
        model = with_adapter(model, args.model)
    sampling = (
        {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    )
    streamer, device = _TimedStreamer(tokenizer), "cpu" if model.device.type == "meta" else model.device
    with torch.inference_mode():
        model.generate(**inputs.to(device), max_new_tokens=args.max_new_tokens, streamer=streamer, **sampling)
    start, first, *rest = streamer.times
    # The first token's time is that of reading the prompt.
    rate = len(rest) / (rest[-1] - first) if rest else 1 / (first - start)
    print(
        f"{1 + len(rest)} tokens at {rate:.1f} tokens per second, "
        f"after {first - start:.2f} s for a prompt of {inputs.input_ids.shape[1]}",
        file=sys.stderr,
    )
    return 0
