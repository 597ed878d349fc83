"""From what a user typed to token ids."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import transformers
from transformers import PreTrainedConfig

from hmc_hf import _process_limits
from hmc_hf._errors import reading_file
from hmc_hf._loading import config_file

MAX_PROMPT = 1 << 22  # characters
_TEMPLATE_BYTES, _TEMPLATE_SECONDS = 1 << 28, 5
Messages = list[dict[str, Any]]


def checked(prompt: str, what: str = "the prompt") -> str:
    try:
        prompt.encode()  # Python lets undecodable bytes through as surrogates
    except UnicodeError as error:
        raise ValueError(f"{what} is not UTF-8 text ({error}): convert it") from error
    if len(prompt) > MAX_PROMPT:
        raise ValueError(f"{what} passes the limit of {MAX_PROMPT:,} characters: shorten it")
    if not prompt.strip():
        raise ValueError(f"{what} is empty")
    return prompt


def standard_input(one_line: bool = False) -> str:
    try:
        return (sys.stdin.readline if one_line else sys.stdin.read)(MAX_PROMPT + 1) if sys.stdin else ""
    except UnicodeError as error:
        raise ValueError(f"the prompt is not UTF-8 text ({error}): convert it") from error


@dataclass(frozen=True)
class Encoder:
    tokenizer: "transformers.PreTrainedTokenizerBase"
    config: PreTrainedConfig
    system: str | None
    raw: bool

    @property
    def chats(self) -> bool:
        return not self.raw and self.tokenizer.chat_template is not None

    def with_system(self, messages: Messages) -> Messages:
        if self.system is None or any(message["role"] in ("system", "developer") for message in messages):
            return messages
        return [{"role": "system", "content": self.system}, *messages]

    def text(self, text: str, is_rendered: bool = False) -> list[int]:
        """A chat template writes its own special tokens."""
        ids = self.tokenizer(text, add_special_tokens=not is_rendered, verbose=False).input_ids
        own = self.config.get_text_config(decoder=True)
        with reading_file(config_file(self.config), "gives no usable context length", "correct it"):
            stretch = (getattr(own, "rope_parameters", None) or {}).get("factor") or 1
            most = float(getattr(own, "max_position_embeddings", None) or math.inf) * max(stretch, 1)
        if len(ids) > most > 0:
            raise ValueError(
                f"the prompt has {len(ids):,} tokens, and the model takes {most:,.0f}: shorten it"
            )
        if not ids:
            raise ValueError("the tokenizer has no token for anything in the prompt")
        return ids

    def chat(self, messages: Messages) -> list[int]:
        template = f"the chat_template of {self.tokenizer.name_or_path}"
        with (
            reading_file(template, "does not work", "correct it, or pass --raw"),
            _process_limits.memory(_TEMPLATE_BYTES),
            _process_limits.processor_time(_TEMPLATE_SECONDS),
        ):
            text = self.tokenizer.apply_chat_template(
                self.with_system(messages), add_generation_prompt=True, tokenize=False
            )
            if not 0 < len(text) <= 2 * MAX_PROMPT:
                raise ValueError(f"it writes {len(text):,} characters")
        return self.text(text, is_rendered=True)

    def question(self, text: str) -> list[int]:
        return self.chat([{"role": "user", "content": text}]) if self.chats else self.text(text)
