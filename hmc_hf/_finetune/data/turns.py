"""Where the assistant's turns are in a rendered conversation.

A turn starts where the prompt for it ends, and ends where the conversation up to it ends. Those shorter
renderings need not be prefixes of the whole: templates drop earlier reasoning, and move the system prompt to
the last request. So a tag goes at the end of the message before each turn, and only what follows the tag is
compared. That also lets a few messages stand for all those before a late turn.
"""

import bisect
import itertools
import re
from collections.abc import Iterator
from typing import Any

from hmc_hf._finetune.data.layouts import Chat
from hmc_hf._finetune.data.messages import Message
from hmc_hf._finetune.data.rows import RowError, size_of
from hmc_hf._finetune.data.sandbox import Span
from hmc_hf._finetune.data.tags import Tags
from hmc_hf._finetune.data.templates import OTHER_TEMPLATE, Template

PROBE = "\U000f0001"  # for private use, so that no text has it
ASK, ANSWER = {"role": "user", "content": PROBE}, {"role": "assistant", "content": PROBE}
SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": SCHEMA}}]
#: This many turns are rendered with all that is before them. Later ones first try `REACHES` messages.
EARLY_TURNS, REACHES = 16, (0, 16)
#: How many characters of a row may be rendered again to find its turns: these, and these for each of its own.
REPEATS, REPEATS_PER_CHARACTER = 8_000_000, 64


def common_prefix(one: str, other: str) -> str:
    differences = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return one[: next(differences, len(other))]


def anchored(messages: list[Message], tags: Tags, empty_too: bool) -> list[Message]:
    result = list(messages)
    for index, (message, following) in enumerate(itertools.pairwise(messages)):
        content = message["content"]
        text = content.rstrip()  # a template may trim the space, and look for a closing tag
        if following["role"] == "assistant" and (text or (empty_too and "tool_calls" not in message)):
            place = text.rindex("</") if text.endswith(">") and "</" in text else len(text)
            result[index] = message | {"content": content[:place] + tags.tag(index) + content[place:]}
    return result


class Excerpts:
    """A conversation with tags, and shorter ones that may render one of its turns alike."""

    def __init__(self, template: Template, chat: Chat, text: str) -> None:
        self.template, self.tools, self.tags = template, chat.tools, Tags(text)
        self.messages, self.whole = chat.messages, text
        self.places: dict[int, int] = {}
        for empty_too in (True, False):
            messages = anchored(chat.messages, self.tags, empty_too)
            try:
                whole = template.render(messages, chat.tools)
            except RowError:
                continue
            bare, places = self.tags.strip(whole)
            if bare == text:
                self.messages, self.whole, self.places = messages, whole, places
                break
        self.tagged = sorted(self.places)
        self.requests, self.answers = (
            [index for index, message in enumerate(chat.messages) if message["role"] == role]
            for role in ("user", "assistant")
        )
        self.allowance = REPEATS + REPEATS_PER_CHARACTER * template.row_size

    def recent(self, index: int, reach: int) -> list[Message] | None:
        """From a request, or a turn after one, that is `reach` or more messages before the turn's tag."""
        if not (count := bisect.bisect_left(self.tagged, index)):
            return None
        request, answer = (
            indices[found - 1] if (found := bisect.bisect(indices, self.tagged[count - 1] - reach)) else -1
            for indices in (self.requests, self.answers)
        )
        if (start := max(request, answer)) <= 0:
            return None
        kept = [0] * (self.messages[0]["role"] in ("system", "developer")) + [request] * (
            0 <= request < start
        )
        stand_ins = [{"role": self.messages[one]["role"], "content": "x"} for one in kept]
        return stand_ins + self.messages[start : index + 1]

    def ending_with(self, index: int, is_early: bool) -> Iterator[tuple[list[Message], Any, bool]]:
        """Messages and tools, and whether they are all up to there, which come last."""
        for reach in () if is_early else REACHES:
            if messages := self.recent(index, reach):
                self.charge(size_of(messages))
                yield messages, self.tools and TOOLS, False
        messages = self.messages[: index + 1]
        self.charge(0 if is_early else size_of([messages, self.tools]))
        yield messages, self.tools, True

    def charge(self, size: int) -> None:
        self.allowance -= size
        if self.allowance < 0:
            raise RowError(
                f"{self.template.name} writes each turn by all that is before it, and the row has too many "
                f"for that. Split the conversation, lower --max-length, or {OTHER_TEMPLATE}."
            )


class Turns:
    def __init__(self, template: Template, added_tokens: list[str]) -> None:
        self.template = template
        tokens = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        self.token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        try:
            self.opening = [ASK]
            template.render(self.opening)
        except RowError:
            self.opening = [{"role": "system", "content": "x"}, ASK]
        self.has_prompt = template.render(self.opening, prompt=True) != template.render(self.opening)
        *_, last = template.render([*self.opening, ANSWER]).split(PROBE)
        try:
            *_, between, _ = template.render([*self.opening, ANSWER, ASK]).split(PROBE)
        except (RowError, ValueError):  # a template for one exchange
            between = last
        closing, closing_between = self.token.search(last), self.token.search(between)
        if self.has_prompt and (shared := list(self.token.finditer(common_prefix(last, between)))):
            closing = closing_between = shared[-1]  # Cohere closes with two tokens
        #: Whether an added token follows a last answer.
        self.closes = closing is not None
        self.closing_text = last.strip()
        # What follows the end-of-turn token: at the end of the text, and up to the next request.
        self.after_last = last[closing.end() :] if closing else ""
        cut = closing_between.end() if closing and closing_between else len(common_prefix(last, between))
        self.before_request = between[cut:].lstrip()

    def prompt(self, messages: list[Message], tools: list[Any] | None) -> str:
        if messages and self.has_prompt:
            return self.template.render(messages, tools, prompt=True)
        return self.template.render([*messages, ANSWER], tools).partition(PROBE)[0]

    def endings(self, excerpts: Excerpts, messages: list[Message], tools: list[Any] | None) -> Iterator[str]:
        """The text to the end of this turn, as the last turn and as an earlier one."""
        is_whole = len(messages) == len(excerpts.messages) and tools is excerpts.tools
        last = excerpts.whole if is_whole else self.template.render(messages, tools)
        yield last.removesuffix(self.after_last)
        earlier = self.template.render([*messages, ASK, ANSWER], tools)
        yield earlier.partition(PROBE)[0].removesuffix(self.before_request)

    def locate(
        self, excerpts: Excerpts, messages: list[Message], tools: list[Any] | None, text: str
    ) -> Span | None:
        """The last of the messages in `text`."""
        prompt, places = excerpts.tags.strip(self.prompt(messages[:-1], tools))
        tag = next((one for one in reversed(places) if one in excerpts.places), -1)
        origin, header = excerpts.places.get(tag, 0), prompt[places.get(tag, 0) :]
        if not text.startswith(header, origin):
            # The prompt opens a tag, such as <think>, that this turn lacks.
            header = re.sub(r"<[^<>\s]*\Z", "", common_prefix(header, text[origin : origin + len(header)]))
        for ending, places in map(excerpts.tags.strip, self.endings(excerpts, messages, tools)):
            turn = ending[places.get(tag, 0) :].rstrip()
            if text.startswith(turn, origin):
                return (origin + len(header), origin + len(turn)) if len(turn) > len(header) else None
        return None

    def find(self, chat: Chat, text: str, limit: int) -> Iterator[Span]:
        """The turns with loss that start within `limit` characters of `text`."""
        excerpts, end = Excerpts(self.template, chat, text), 0
        for number, index in enumerate(chat.trained):
            if max(end, excerpts.places.get(index - 1, 0)) >= limit:
                return
            for messages, tools, is_all in excerpts.ending_with(index, number < EARLY_TURNS):
                try:
                    span = self.locate(excerpts, messages, tools, text)
                except RowError:
                    if is_all:
                        raise
                    continue
                if span and span[0] >= end:
                    break
            else:
                raise RowError(
                    f"message {index + 1} cannot be found in what {self.template.name} makes of the row. "
                    f"Mark the assistant's text with {{% generation %}}, and {OTHER_TEMPLATE}."
                )
            if span[0] >= limit:
                return
            end = span[1]
            yield span
