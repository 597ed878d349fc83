"""Calls `generate` as the command's flags ask."""

import argparse
import math
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from hmc_hf._loading import running
from hmc_patches.compat.transformers import cache_in

#: What each flag may be, in words and as a test.
_RANGES = {
    "temperature": ("finite and not negative", lambda x: 0 <= x < math.inf),
    "top_k": ("0 or more", lambda x: x >= 0),
    "top_p": ("above 0, and at most 1", lambda x: 0 < x <= 1),
    "min_p": ("from 0 to 1", lambda x: 0 <= x <= 1),
    "repetition_penalty": ("finite and above 0", lambda x: 0 < x < math.inf),
    "seed": ("from 0 to 2^64 - 1", lambda x: 0 <= x < 1 << 64),
}


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    """What is not given stays as the model's generation config has it."""
    given = {name: value for name in _RANGES if (value := getattr(args, name)) is not None}
    for name, value in given.items():
        if not _RANGES[name][1](value):
            raise ValueError(f"--{name.replace('_', '-')} must be {_RANGES[name][0]}, not {value}")
    given.pop("seed", None)
    narrows = bool(given.keys() & {"top_k", "top_p", "min_p"})
    if given.get("temperature") == 0:
        if narrows:
            raise ValueError(
                "--temperature 0 takes the likeliest token: leave out --top-k, --top-p and --min-p"
            )
        del given["temperature"]
    fixed = {"num_beams": 1, "num_return_sequences": 1, "max_new_tokens": args.max_new_tokens}
    return given | fixed | {"do_sample": narrows or "temperature" in given}


@dataclass(frozen=True)
class Answerer:
    model: Any
    tokenizer: "transformers.PreTrainedTokenizerBase"
    name: str
    settings: dict[str, Any]

    @property
    def stop_ids(self) -> list[int]:
        ids = self.model.generation_config.eos_token_id
        return [] if ids is None else ids if isinstance(ids, list) else [ids]

    def generate(self, prompts: list[list[int]], **more: object) -> tuple[list[list[int]], tuple[str, Any]]:
        """Each prompt's new tokens, up to the one that ends them, and the cache with its argument's name."""
        pads = (self.model.generation_config.pad_token_id, *self.stop_ids, 0)
        pad, width = next(one for one in pads if one is not None and one >= 0), max(map(len, prompts))
        device = "cpu" if self.model.device.type == "meta" else self.model.device
        ids = torch.tensor([[pad] * (width - len(one)) + one for one in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(one)) + [1] * len(one) for one in prompts], device=device)
        settings = self.settings | {"pad_token_id": pad, "max_length": None, "return_dict_in_generate": True}
        with running(self.name), torch.inference_mode():
            out = self.model.generate(input_ids=ids, attention_mask=mask, **settings, **more)
        answers, stops = out.sequences[:, width:].tolist(), self.stop_ids
        ends = [next((n + 1 for n, token in enumerate(one) if token in stops), None) for one in answers]
        return [one[:end] for one, end in zip(answers, ends, strict=True)], cache_in(out)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
