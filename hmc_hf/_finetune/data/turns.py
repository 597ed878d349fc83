"""Where the assistant's turns are in a rendered conversation.

Without `{% generation %}` marks, a turn starts where the prompt for it ends, and ends where the conversation
up to it ends. Those shorter renderings need not be prefixes of the whole: templates drop earlier reasoning,
and move the system prompt to the last request. So an anchor goes at the end of the message before each turn,
and only what follows the anchor is compared.
"""

import itertools
import re
from collections.abc import Iterator

from hmc_hf._finetune.data.layouts import Chat
from hmc_hf._finetune.data.messages import Message
from hmc_hf._finetune.data.rows import RowError
from hmc_hf._finetune.data.templates import OTHER_TEMPLATE, Span, Template

ANCHOR, PROBE = "\U000f0000", "\U000f0001"  # for private use, so that no text has them
ASK, ANSWER = {"role": "user", "content": PROBE}, {"role": "assistant", "content": PROBE}


def common_prefix(one: str, other: str) -> str:
    differences = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return one[: next(differences, len(other))]


def anchored(messages: list[Message]) -> list[Message]:
    result = list(messages)
    for index, (message, following) in enumerate(itertools.pairwise(messages)):
        if following["role"] == "assistant" and (text := message["content"].rstrip()):
            # Before the trailing space, which a template may trim.
            result[index] = message | {"content": text + ANCHOR + message["content"][len(text) :]}
    return result


class Turns:
    def __init__(self, template: Template, special_tokens: list[str]) -> None:
        self.template = template
        tokens = sorted(filter(str.strip, special_tokens), key=len, reverse=True)
        self.special = re.compile(rf"\s*(?:{'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self.has_prompt = template.render([ASK], prompt=True) != template.render([ASK])
        *_, last = template.render([ASK, ANSWER]).split(PROBE)
        try:
            *_, between, _ = template.render([ASK, ANSWER, ASK]).split(PROBE)
        except (RowError, ValueError):  # a template for one exchange
            between = last
        closing, closing_between = self.special.search(last), self.special.search(between)
        if self.has_prompt and (shared := list(self.special.finditer(common_prefix(last, between)))):
            closing = closing_between = shared[-1]  # Cohere closes with two tokens
        self.closes = closing is not None
        # What follows the end-of-turn token: at the end of the text, and up to the next request.
        self.after_last = last[closing.end() :] if closing else ""
        cut = closing_between.end() if closing and closing_between else len(common_prefix(last, between))
        self.before_request = between[cut:].lstrip()
        if not self.closes:
            template.notes.say(
                "The chat template has no end-of-turn token, so a last turn does not teach the model to stop"
            )

    def prompt(self, chat: Chat, index: int) -> str:
        if index and self.has_prompt:
            return self.template.render(chat.messages[:index], chat.tools, prompt=True)
        return self.template.render([*chat.messages[:index], ANSWER], chat.tools).partition(PROBE)[0]

    def endings(self, chat: Chat, index: int, whole: str) -> Iterator[str]:
        """The text to the end of this turn, as the last turn and as an earlier one."""
        messages = chat.messages[: index + 1]
        last = whole if len(messages) == len(chat.messages) else self.template.render(messages, chat.tools)
        yield last.removesuffix(self.after_last)
        earlier = self.template.render([*messages, ASK, ANSWER], chat.tools)
        yield earlier.partition(PROBE)[0].removesuffix(self.before_request)

    def find(self, chat: Chat, text: str, limit: int) -> Iterator[Span]:
        """The turns with loss that start within `limit` characters of `text`."""
        marked = chat._replace(messages=anchored(chat.messages))
        whole = self.template.render(marked.messages, chat.tools)
        if whole.replace(ANCHOR, "") == text:
            chat = marked
        else:
            whole = text
        anchors = [0, *itertools.accumulate(map(len, whole.split(ANCHOR)))] if chat is marked else [0]
        end = 0
        for index in chat.trained:
            prompt = self.prompt(chat, index)
            count = min(prompt.count(ANCHOR), len(anchors) - 1)
            origin, header = anchors[count], after_anchor(prompt, count, chat is marked)
            if not text.startswith(header, origin):
                # The prompt opens a tag, such as <think>, that this turn lacks.
                header = re.sub(r"<[^<>\s]*\Z", "", common_prefix(header, text[origin:]))
            start = origin + len(header)
            if start >= limit:
                return
            endings = (after_anchor(one, count, chat is marked) for one in self.endings(chat, index, whole))
            turn = next((one for one in map(str.rstrip, endings) if text.startswith(one, origin)), "")
            if start < end or origin + len(turn) <= start:
                raise RowError(
                    f"message {index + 1} cannot be found in what the chat template makes of the row. "
                    f"Mark the assistant's text with {{% generation %}}, and {OTHER_TEMPLATE}."
                )
            end = origin + len(turn)
            if not self.closes and (opener := self.special.match(text, end)):
                end = opener.end()  # GLM stops at the token that opens the next turn
            yield start, end


def after_anchor(text: str, count: int, has_anchors: bool) -> str:
    return "".join(text.split(ANCHOR)[count:]) if has_anchors else text
