"""Answers that stream to standard output: one, or a conversation's."""

import contextlib
import importlib
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import DynamicCache, DynamicLayer

from hmc_hf._generate import prompts
from hmc_hf._generate.answering import Answerer


class _TimedStreamer(transformers.TextStreamer):
    def __init__(self, tokenizer: "transformers.PreTrainedTokenizerBase") -> None:
        super().__init__(
            tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        self.times: list[float] = []  # of the prompt, and then of each token

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


def stream(answerer: Answerer, ids: list[int], **kept: DynamicCache) -> tuple[list[int], tuple[str, Any]]:
    """Prints the answer and its speed. Returns its tokens, and the cache with its argument's name."""
    streamer, cached = _TimedStreamer(answerer.tokenizer), sum(one.get_seq_length() for one in kept.values())
    (answer,), cache = answerer.generate([ids], streamer=streamer, **kept)
    start, first, *rest = streamer.times
    # The first token's time is that of reading the prompt, and the second's that of recording the step.
    timed = streamer.times[min(2, len(rest)) :]
    print(
        f"{1 + len(rest)} tokens at {(len(timed) - 1) / (timed[-1] - timed[0]):.1f} tokens per second, "
        f"after {first - start:.2f} s for a prompt of {len(ids)}"
        + f", {cached} of them cached"
        * bool(cached),
        file=sys.stderr,
    )
    return answer, cache


def _still_valid(cache: object, seen: list[int], ids: list[int]) -> DynamicCache | None:
    """A template may write an earlier turn otherwise, for instance without its reasoning."""
    if not isinstance(cache, DynamicCache):
        return None
    pairs, length = zip(seen, ids[:-1], strict=False), cache.get_seq_length()
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    if shared < length:
        # A window or a recurrent state cannot be taken back.
        if not shared or any(type(layer) is not DynamicLayer for layer in cache.layers):
            return None
        cache.crop(shared - length)
    return cache


def _turns() -> Iterator[str]:
    if not (sys.stdin and sys.stdin.isatty()):
        yield from iter(lambda: prompts.standard_input(one_line=True), "")
        return
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # it gives `input` its editing and history
    print("Ctrl-C stops an answer, and Ctrl-D ends the conversation.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")


def converse(answerer: Answerer, encoder: prompts.Encoder, first: str | None) -> None:
    messages: prompts.Messages = []
    cache: Any = None
    name, seen, is_typed = "", list[int](), bool(sys.stdin and sys.stdin.isatty())
    for lines in ([first or ""], _turns()):
        for line in filter(str.strip, lines):
            try:
                asked = [*messages, {"role": "user", "content": prompts.checked(line).rstrip("\r\n")}]
                ids = encoder.chat(asked)
                kept = {} if _still_valid(cache, seen, ids) is None else {name: cache}
                answer, (name, cache) = stream(answerer, ids, **kept)
            except (ValueError, KeyboardInterrupt) as error:
                if not is_typed:
                    raise
                print(f"\nThat turn is left out: {str(error) or 'it was stopped'}.", file=sys.stderr)
                cache = None
                continue
            messages, seen = [*asked, {"role": "assistant", "content": answerer.decode(answer)}], ids + answer
