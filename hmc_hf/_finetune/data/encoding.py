"""From examples to token ids and labels."""

import bisect
import datetime
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hmc_hf._finetune.data.layouts import Chat, Plain
from hmc_hf._finetune.data.rows import DataError, Notes, RowError
from hmc_hf._finetune.data.templates import Span, Template
from hmc_hf._finetune.data.turns import Turns

NO_LOSS = -100
START, END = operator.itemgetter(0), operator.itemgetter(1)


class Rendered(NamedTuple):
    text: str
    #: Given how many characters are kept, the ranges of them with loss.
    spans: Callable[[int], Iterable[Span]]
    is_chat: bool


class Encoder:
    def __init__(self, tokenizer: Any, max_length: int, today: datetime.date, notes: Notes) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise DataError(
                f"{type(tokenizer).__name__} cannot tell which characters a token covers, and the labels "
                "need that. Use a copy of the model that has a tokenizer.json."
            )
        self.tokenizer, self.max_length, self.today, self.notes = tokenizer, max_length, today, notes
        self.has_template = bool(tokenizer.chat_template)
        self.templates: dict[str, Template] = {}  # a tokenizer may have a second one for tools
        self.turns: dict[str, Turns] = {}

    def render(self, example: Plain | Chat) -> Rendered | None:
        """Gives None for an example with nothing to learn."""
        rendered = self.render_chat(example) if isinstance(example, Chat) else self.render_plain(example)
        if rendered is None:
            return None
        try:
            rendered.text.encode()
        except UnicodeEncodeError as error:
            raise RowError(
                f"the text after {error.object[: error.start][-30:]!r} is not UTF-8, or is half of an "
                'escaped pair. Save the file as UTF-8 (in Excel, as "CSV UTF-8").'
            ) from error
        return rendered

    def render_plain(self, plain: Plain) -> Rendered | None:
        if not plain.completion.strip():
            return None
        if self.tokenizer.eos_token_id is None:
            raise RowError("plain text ends with EOS, but the tokenizer has none. Set its eos_token.")
        text = plain.prompt + plain.completion
        return Rendered(text, lambda _: [(len(plain.prompt), len(text))], is_chat=False)

    def render_chat(self, chat: Chat) -> Rendered | None:
        if not chat.messages:
            return None
        try:
            source = self.tokenizer.get_chat_template(tools=chat.tools)
        except ValueError as error:
            raise RowError(
                "this is a conversation, but the tokenizer has no chat template for it. "
                "Give one with --chat-template, or start from the model's instruct version."
            ) from error
        if source not in self.templates:
            self.templates[source] = Template(self.tokenizer, source, self.today, self.notes)
            if self.tokenizer.sanitize_control_tokens:
                self.notes.say("Special tokens inside a message are read as tokens, not sanitized")
        template = self.templates[source]
        template.adapt(chat)
        if not chat.trained:
            return None
        text, marks = template.run(chat.messages, chat.tools, return_assistant_tokens_mask=template.has_marks)
        turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        # Marks do not say which message they belong to, so some turns can be chosen only if each has one.
        if marks and (chat.trained == turns or len(marks) == len(turns)):
            if chat.trained != turns:
                marks = [mark for index, mark in zip(turns, marks, strict=True) if index in chat.trained]
            self.notes.say("The loss follows the chat template's {% generation %} marks")
            return Rendered(text, lambda _: marks, is_chat=True)
        if source not in self.turns:
            self.turns[source] = Turns(template, list(self.tokenizer.get_added_vocab()))
        return Rendered(text, lambda limit: self.turns[source].find(chat, text, limit), is_chat=True)

    def tokenize(self, batch: list[Rendered]) -> Iterator[tuple[list[int], list[Span]]]:
        """Each text's ids, and the characters that each id covers."""
        results = {}
        for is_chat in {one.is_chat for one in batch}:
            encoded = self.tokenizer(
                [one.text for one in batch if one.is_chat == is_chat],
                add_special_tokens=not is_chat,  # a template writes its own
                return_offsets_mapping=True,
                return_attention_mask=False,
                verbose=False,
            )
            results[is_chat] = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        return (next(results[one.is_chat]) for one in batch)

    def frame(self, ids: list[int], offsets: list[Span], length: int) -> tuple[list[int], list[Span]]:
        """Gives plain text one BOS at most, and one EOS, which counts as covering the last character."""
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        first, last = int(ids[:2] == [bos, bos]), len(ids)
        while last > first and ids[last - 1] == eos:
            last -= 1
        return [*ids[first:last], eos], [*offsets[first:last], (length - 1, length)]

    def label(
        self, rendered: Rendered, ids: list[int], offsets: list[Span]
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """The ids and labels that are kept, and how many tokens were cut off."""
        if not rendered.is_chat:
            ids, offsets = self.frame(ids, offsets, len(rendered.text))
        kept = np.array(ids[: self.max_length], np.int32)
        labels = np.full_like(kept, NO_LOSS)
        for start, end in rendered.spans(offsets[len(kept) - 1][1] if ids else 0):
            # A token that straddles the start has loss: " Paris" after a prompt that ends with a space.
            first, last = (
                bisect.bisect_right(offsets, start, key=END),
                bisect.bisect_left(offsets, end, key=START),
            )
            last = last if rendered.is_chat else len(ids)
            labels[first:last] = kept[first:last]
        labels[:1] = NO_LOSS  # in a packed row, the example before would have to predict it
        return kept, labels, len(ids) - len(kept)
