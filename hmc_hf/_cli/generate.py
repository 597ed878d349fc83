"""Stream a model's answer, and print its speed."""

import argparse
import functools
import math
import sys
import time

import torch
import transformers
from safetensors import SafetensorError
from transformers import PreTrainedConfig

from hmc_hf import _file_checks, _machine, from_pretrained, patch_model, quantize_model
from hmc_hf._cli import budget
from hmc_hf._cli.arguments import add_max_resident, add_quantization, format_to_quantize, positive
from hmc_hf._errors import reading_file
from hmc_hf._from_pretrained import with_adapter
from hmc_hf._loading import adapter_base, check_adapted, config_file, read_config, read_tokenizer, running
from hmc_hf._on_disk import choice
from hmc_hf._quantized.files import Source

_PROMPT = "Explain in a few sentences what a mixture-of-experts model is."
MAX_PROMPT = 1 << 22  # characters
_TEMPLATE_BYTES, _TEMPLATE_SECONDS = 1 << 28, 5


class _TimedStreamer(transformers.TextStreamer):
    def __init__(self, tokenizer: "transformers.PreTrainedTokenizerBase") -> None:
        super().__init__(
            tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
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
    add("--quantize", action="store_true", help="quantize the weights after loading them")
    add_quantization(parser)
    add(
        "--dtype",
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="(default: the checkpoint's)",
    )
    add_max_resident(parser)
    add("--device-map", metavar="MAP", help="a device, or auto (default: the accelerator if there is one)")
    add("--offload-folder", metavar="DIR", help="for weights that --device-map auto has no room for")


def _encode(
    tokenizer: "transformers.PreTrainedTokenizerBase", prompt: str, raw: bool
) -> "transformers.BatchEncoding":
    as_chat = not raw and tokenizer.chat_template is not None
    if as_chat:
        template = f"the chat_template of {tokenizer.name_or_path}"
        with (
            reading_file(template, "does not work", "correct it, or pass --raw"),
            budget.memory(_TEMPLATE_BYTES),
            budget.processor_time(_TEMPLATE_SECONDS),
        ):
            chat = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            if not 0 < len(prompt) <= 2 * MAX_PROMPT:
                raise ValueError(f"it writes {len(prompt):,} characters")
    return tokenizer(prompt, add_special_tokens=not as_chat, return_tensors="pt", return_token_type_ids=False)


def _read_prompt(given: str) -> str:
    try:
        prompt = (sys.stdin.read(MAX_PROMPT + 1) if sys.stdin else "") if given == "-" else given
        prompt.encode()  # Python lets undecodable bytes through as surrogates
    except UnicodeError as error:
        raise ValueError(f"the prompt is not UTF-8 text ({error}): convert it") from error
    if len(prompt) > MAX_PROMPT:
        raise ValueError(f"the prompt passes the limit of {MAX_PROMPT:,} characters: shorten it")
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    return prompt


def _check_length(tokens: int, config: PreTrainedConfig) -> None:
    text = config.get_text_config(decoder=True)
    with reading_file(config_file(config), "gives no usable context length", "correct it"):
        stretch = (getattr(text, "rope_parameters", None) or {}).get("factor") or 1
        most = float(getattr(text, "max_position_embeddings", None) or math.inf) * max(stretch, 1)
    if tokens > most > 0:
        raise ValueError(f"the prompt has {tokens:,} tokens, and the model takes {most:,.0f}: shorten it")


def run(args: argparse.Namespace) -> int:
    format = format_to_quantize(args, may_be_quantized=True)
    if not 0 <= args.temperature < math.inf:
        raise ValueError(f"--temperature must be finite and not negative, not {args.temperature}")
    prompt, base, own = _read_prompt(args.prompt), adapter_base(args.model), Source(args.model, {})
    if base is not None:
        check_adapted(own, base)
    config = read_config(base or args.model)  # its errors are clearer than a tokenizer's
    tokenizer = read_tokenizer(args.model if base is None or own.find("tokenizer_config.json") else base)
    inputs = _encode(tokenizer, prompt, args.raw)
    _check_length(inputs.input_ids.shape[1], config)
    max_resident, say = args.max_resident, functools.partial(print, file=sys.stderr)
    if max_resident or not (args.device_map or args.offload_folder):
        where = _machine.accelerator()
        max_resident = choice.choose(
            max_resident, base or args.model, config, args.dtype, where, bool(format), say
        )
    options = {
        "max_resident": max_resident,
        "generation_config": _file_checks.read_generation_config(own),
        "device_map": args.device_map or _machine.accelerator(),
        "offload_folder": args.offload_folder,
        "activations": None if format else args.activations,
    }
    try:
        model = from_pretrained(base or args.model, dtype=args.dtype, trust_remote_code=False, **options)
    except SafetensorError as error:  # what it reads has been checked
        if args.offload_folder is None:
            raise
        raise OSError(f"could not write in {args.offload_folder} ({error}): name another folder") from error
    if format:
        quantize_model(model, format=format)
    if format and args.activations:
        patch_model(model, activations=args.activations)
    if base is not None:
        model = with_adapter(model, args.model)
    sampling = (
        {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    )
    streamer, device = _TimedStreamer(tokenizer), "cpu" if model.device.type == "meta" else model.device
    sampling |= {"num_beams": 1, "num_return_sequences": 1}
    with running(args.model), torch.inference_mode():
        model.generate(**inputs.to(device), max_new_tokens=args.max_new_tokens, streamer=streamer, **sampling)
    start, first, *rest = streamer.times
    # The first token's time is that of reading the prompt, and the second's that of recording the step.
    timed = streamer.times[min(2, len(rest)) :]
    rate = (len(timed) - 1) / (timed[-1] - timed[0])
    print(
        f"{1 + len(rest)} tokens at {rate:.1f} tokens per second, "
        f"after {first - start:.2f} s for a prompt of {inputs.input_ids.shape[1]}",
        file=sys.stderr,
    )
    return 0
