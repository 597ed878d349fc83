"""From a conversation to its text, and to the ranges of it that have loss."""

import bisect
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from hmc_hf._finetune.data.endings import Endings
from hmc_hf._finetune.data.layouts import Chat
from hmc_hf._finetune.data.parts import Checker
from hmc_hf._finetune.data.rows import RowError
from hmc_hf._finetune.data.sandbox import Span
from hmc_hf._finetune.data.templates import Template
from hmc_hf._finetune.data.turns import Turns


class Loss(NamedTuple):
    spans: list[Span]
    #: The last span of each turn.
    closing: list[Span]


class ChatRenderer:
    def __init__(
        self, template: Template, tokenizer: PreTrainedTokenizerBase, stops: Collection[str]
    ) -> None:
        self.template, self.notes, self.checker = template, template.notes, Checker(template)
        self.tokenizer, self.stops = tokenizer, stops

    @functools.cached_property
    def turns(self) -> Turns | None:
        """None for a template with marks that takes no made-up conversation."""
        try:
            return Turns(self.template, list(self.tokenizer.get_added_vocab()))
        except RowError:
            if self.template.program.has_marks:
                return None
            raise

    @functools.cached_property
    def endings(self) -> Endings:
        return Endings(self.turns, self.stops, self.tokenizer.eos_token)

    def render(self, chat: Chat, where: str) -> tuple[str, Callable[[int], Loss]]:
        """The text, and its loss given how many characters are kept."""
        text, marks = self.template.adapt(chat)
        size = self.template.row_size
        self.checker.check(chat, text, where)
        stops = self.endings.stops
        if any(stop in chat.messages[index]["content"] for index in chat.trained for stop in stops):
            self.notes.count("Rows with an answer that spells out a token on which generation stops", where)
        ended = text + self.missing(chat, text, where)

        def loss(limit: int) -> Loss:
            self.template.row_size = size
            chosen = self.chosen(chat, marks, where)
            if chosen:
                return self.from_marks(chat, text, ended, limit, chosen, where)
            spans = self.found(chat, text, ended, limit)
            return Loss(spans, spans)

        return ended, loss

    def missing(self, chat: Chat, text: str, where: str) -> str:
        """The token to add, where the template leaves a last turn open."""
        token = self.endings.missing.get("tool_calls" in chat.messages[-1])
        is_last = chat.trained[-1] == len(chat.messages) - 1
        if not (token and is_last and self.turns) or self.endings.is_stopped(text, 0, len(text)):
            return ""
        cause = "the chat template has no token that ends a last turn"
        if self.turns.closing_text and not self.turns.closes:
            cause = f"the chat template's {self.turns.closing_text[:40]!r} is not one token of this tokenizer"
        self.notes.count(f"Rows given a last {token!r} to stop on, since {cause}", where)
        return token

    def chosen(self, chat: Chat, marks: list[Span], where: str) -> list[Span]:
        """Marks do not say which message they belong to, so some turns can be chosen only if each has one."""
        turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if chat.trained != turns:
            trained = set(chat.trained)
            pairs = zip(turns, marks, strict=True) if len(marks) == len(turns) else ()
            marks = [mark for index, mark in pairs if index in trained]
        if marks:
            self.notes.say("The loss follows the chat template's {% generation %} marks")
        elif self.template.program.has_marks:
            self.notes.count("Rows whose {% generation %} marks do not show the turns, and are unused", where)
        return marks

    def found(self, chat: Chat, text: str, ended: str, limit: int) -> list[Span]:
        turns = self.turns or Turns(self.template, [])  # which raises, with the template's reason
        spans = turns.find(chat, text, min(limit, len(text)))
        return [(start, self.endings.extended(ended, start, end)) for start, end in spans]

    def from_marks(
        self, chat: Chat, text: str, ended: str, limit: int, marks: list[Span], where: str
    ) -> Loss:
        """The marks, and whatever of each turn comes after them if they do not reach its end."""
        endings, marks = self.endings, [(start, end) for start, end in marks if start < end]
        stopped = [mark for mark in marks if endings.is_stopped(text, *mark)]
        if len(stopped) == len(chat.trained):
            return Loss(marks, stopped)
        try:
            turns = self.found(chat, text, ended, limit)
        except RowError:  # marks are the way out for a template whose turns cannot be found
            turns = [(start, endings.extended(ended, start, end)) for start, end in marks]
            turns = [turn for turn in turns if endings.is_stopped(ended, *turn)] or turns
            if len(turns) < len(chat.trained):
                self.notes.count("Rows whose marks show fewer ends of turns than there are answers", where)
        added, closing = [], []
        for start, end in turns:
            before = bisect.bisect_left(marks, (end,))
            first, last = marks[before - 1] if before and marks[before - 1][1] > start else (start, start)
            if last < end and not endings.is_stopped(text, first, last):
                added.append((last, endings.first_stop(ended, last, end)))
                last = added[-1][1]
            closing.append((first, last))
        if added:
            self.notes.count("Rows whose loss goes on past the marks, to the token that ends the turn", where)
        return Loss(marks + added, closing)
