"""From examples to token ids and labels."""

import bisect
import datetime
import operator
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from hmc_hf._finetune.data.chats import ChatRenderer, Loss
from hmc_hf._finetune.data.layouts import Chat, Plain
from hmc_hf._finetune.data.rows import DataError, Notes, RowError
from hmc_hf._finetune.data.sandbox import Span
from hmc_hf._finetune.data.templates import Template

NO_LOSS = -100
START, END = operator.itemgetter(0), operator.itemgetter(1)


class Rendered(NamedTuple):
    where: str
    text: str
    #: Given how many characters are kept, the ranges of them with loss.
    loss: Callable[[int], Loss]
    #: The tokens that may end a turn. Plain text has None.
    stops: Collection[str] | None

    @property
    def is_chat(self) -> bool:
        return self.stops is not None


class Encoder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        today: datetime.date,
        notes: Notes,
        stop_ids: Collection[int],
        template_name: str,
    ) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise DataError(
                f"{type(tokenizer).__name__} cannot tell which characters a token covers, and the labels "
                "need that. Use a copy of the model that has a tokenizer.json."
            )
        self.tokenizer, self.max_length, self.today, self.notes = tokenizer, max_length, today, notes
        self.has_template = bool(tokenizer.chat_template)
        self.template_name = template_name
        # A tokenizer of bytes knows every character, and may name its EOS as the unknown token.
        is_spare = tokenizer.unk_token_id in (tokenizer.eos_token_id, tokenizer.bos_token_id)
        self.unknown = None if is_spare else tokenizer.unk_token_id
        self.added = tokenizer.get_added_vocab()
        self.known_stops = [token for token, one in self.added.items() if one in stop_ids]
        self.renderers: dict[str, ChatRenderer] = {}  # a tokenizer may have a second template for tools
        #: What the examples so far teach the model to end with.
        self.stop_ids: set[int] = set()

    def render(self, example: Plain | Chat, where: str) -> Rendered | None:
        """Gives None for an example with nothing to learn."""
        if isinstance(example, Chat):
            rendered = self.render_chat(example, where)
        else:
            rendered = self.render_plain(example, where)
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

    def render_plain(self, plain: Plain, where: str) -> Rendered | None:
        if not plain.completion.strip():
            return None
        if self.tokenizer.eos_token_id is None:
            raise RowError("plain text ends with EOS, but the tokenizer has none. Set its eos_token.")
        text = plain.prompt + plain.completion
        return Rendered(where, text, lambda _: Loss([(len(plain.prompt), len(text))], []), None)

    def render_chat(self, chat: Chat, where: str) -> Rendered | None:
        if not chat.messages:
            return None
        try:
            source = self.tokenizer.get_chat_template(tools=chat.tools)
        except ValueError as error:
            raise RowError(
                "this is a conversation, but the tokenizer has no chat template for it. "
                "Give one with --chat-template, or start from the model's instruct version."
            ) from error
        if source not in self.renderers:
            template = Template(self.tokenizer, source, self.template_name, self.today, self.notes)
            self.renderers[source] = ChatRenderer(template, self.tokenizer, self.known_stops)
            if self.tokenizer.sanitize_control_tokens:
                self.notes.say("Special tokens inside a message are read as tokens, not sanitized")
        renderer = self.renderers[source]
        if not chat.trained:
            renderer.template.adapt_roles(chat)  # a misspelled assistant is a fault, not a row to drop
            return None
        text, loss = renderer.render(chat, where)
        if renderer.endings.answer:
            self.stop_ids.add(self.tokenizer.convert_tokens_to_ids(renderer.endings.answer))
        return Rendered(where, text, loss, renderer.endings.stops)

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
        limit = offsets[len(kept) - 1][1] if ids else 0
        loss = rendered.loss(limit)
        for start, end in loss.spans:
            # A token that straddles the start has loss: " Paris" after a prompt that ends with a space.
            first = bisect.bisect_right(offsets, start, key=END)
            last = bisect.bisect_left(offsets, end, key=START) if rendered.is_chat else len(ids)
            labels[first:last] = kept[first:last]
        labels[:1] = NO_LOSS  # in a packed row, the example before would have to predict it
        if (labels != NO_LOSS).any():
            self.check(rendered, ids, offsets, loss, len(kept))
        return kept, labels, len(ids) - len(kept)

    def check(self, rendered: Rendered, ids: list[int], offsets: list[Span], loss: Loss, kept: int) -> None:
        """Notes the token that ends each turn, and counts the turns and the text that the tokens lack."""
        if self.unknown in ids and self.tokenizer.unk_token not in rendered.text:
            self.notes.count("Rows with characters that the tokenizer has no token for", rendered.where)
        if rendered.stops is None:
            self.stop_ids.add(ids[-1])
            return
        for start, end in loss.closing:
            end = start + len(rendered.text[start:end].rstrip())
            last = bisect.bisect_left(offsets, end, key=START) - 1
            if last >= kept:
                if start < offsets[kept - 1][1]:
                    self.notes.count(
                        "Turns that --max-length cuts before the token that ends them", rendered.where
                    )
            elif (token := self.tokenizer.convert_ids_to_tokens(ids[last])) in rendered.stops:
                self.stop_ids.add(ids[last])
            else:
                ending = repr(token) if token in self.added else "ordinary text"
                self.notes.count(
                    f"Turns that end in {ending}, on which generation cannot stop", rendered.where
                )
