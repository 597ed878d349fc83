"""Checks that all that a conversation holds comes out of the chat template.

Each part gets a tag, the template runs once more, and a tag that is missing is a part that it leaves out.
"""

import bisect
from typing import Any, NamedTuple

from hmc_hf._finetune.data.layouts import Chat
from hmc_hf._finetune.data.messages import Message
from hmc_hf._finetune.data.rows import RowError
from hmc_hf._finetune.data.sandbox import Span
from hmc_hf._finetune.data.tags import Tags
from hmc_hf._finetune.data.templates import OTHER_TEMPLATE, REASONING, Template

#: The keys of a message that tags account for.
OWN_KEYS = {"role", "content", "tool_calls", *REASONING}


class Part(NamedTuple):
    kind: str  # in the plural
    message: int | None
    is_needed: bool
    #: A text has a tag at each end, and this many characters between them that are not white space.
    length: int | None = None


def filled(text: str) -> int:
    return sum(map(len, text.split()))


class Tagger:
    """Part `n` has the tag `2n`, and a text also has `2n + 1` at its end."""

    def __init__(self, tags: Tags) -> None:
        self.tags = tags
        self.parts: list[Part] = []

    def tag(self, part: Part) -> str:
        self.parts.append(part)
        return self.tags.tag(2 * len(self.parts) - 2)

    def text(self, text: str, part: Part) -> str:
        if not (body := text.strip()):
            return text
        before, after = text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]
        opening = self.tag(part._replace(length=filled(body)))
        return before + opening + body + self.tags.tag(2 * len(self.parts) - 1) + after

    def values(self, value: object, part: Part) -> Any:
        if isinstance(value, dict):
            return {key: self.values(one, part) for key, one in value.items()}
        if isinstance(value, list | tuple):
            return [self.values(one, part) for one in value]
        return None if value is None else f"{value}{self.tag(part)}"

    def schema(self, value: object) -> Any:
        if not isinstance(value, dict):
            return value
        result = {key: self.schema(one) for key, one in value.items()}
        if isinstance(text := result.get("description"), str):
            result["description"] = self.text(text, Part("descriptions in tools", None, False))
        if isinstance(properties := result.get("properties"), dict):
            part = Part("parameters of tools", None, False)
            result["properties"] = {f"{name}{self.tag(part)}": one for name, one in properties.items()}
        return result

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if "function" not in tool:  # one that is built into a server
            return tool
        name = tool["function"]["name"] + self.tag(Part("tools", None, False))
        return tool | {"function": self.schema(tool["function"]) | {"name": name}}

    def call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        name = call["function"]["name"] + self.tag(Part("tool calls", index, True))
        arguments = self.values(call["function"]["arguments"], Part("arguments of tool calls", index, True))
        return call | {"function": {"name": name, "arguments": arguments}}

    def message(self, message: Message, index: int) -> Message:
        result, content, reasoning = dict(message), message["content"], Part("reasoning", index, False)
        keys = [key for key in REASONING if isinstance(message.get(key), str)]
        tagged = {text: self.text(text, reasoning) for text in dict.fromkeys(message[key] for key in keys)}
        result |= {key: tagged[message[key]] for key in keys}
        result |= {
            key: self.values(message[key], reasoning) for key in (message.keys() & REASONING) - {*keys}
        }
        thought = ""
        if message["role"] == "assistant" and "</think>" in content:
            thought, closing, content = content.rpartition("</think>")
            before, opening, inside = (
                thought.partition("<think>") if "<think>" in thought else ("", "", thought)
            )
            thought = self.text(before, reasoning) + opening + self.text(inside, reasoning) + closing
        if calls := message.get("tool_calls"):
            result["tool_calls"] = [self.call(call, index) for call in calls]
        kind = "text beside tool calls" if calls else f"{message['role']} messages"
        return result | {"content": thought + self.text(content, Part(kind, index, not calls))}


class Checker:
    def __init__(self, template: Template) -> None:
        self.template, self.notes = template, template.notes
        self.used_keys: dict[tuple[str, str], bool] = {}

    def check(self, chat: Chat, text: str, where: str) -> None:
        """Refuses a row that would lose a message or a tool call, and counts whatever else is left out."""
        self.check_keys(chat, text)
        tagger = Tagger(Tags(text))
        messages = [tagger.message(message, index) for index, message in enumerate(chat.messages)]
        try:
            tagged, marks = self.template.run(messages, chat.tools and list(map(tagger.tool, chat.tools)))
        except RowError:
            self.notes.count("Rows that the chat template takes only unaltered, so are not checked", where)
            return
        bare, places = tagger.tags.strip(tagged)
        remarks = []
        for number, part in enumerate(tagger.parts):
            start, end = places.get(2 * number), places.get(2 * number + 1)
            if start is None and end is None:
                if part.is_needed:
                    raise RowError(
                        f"{self.template.name} leaves out {part.kind}, "
                        f"here in message {(part.message or 0) + 1}. Write them as the text of a user's or "
                        f"an assistant's message, or {OTHER_TEMPLATE}."
                    )
                remarks.append(f"Rows where the chat template leaves out {part.kind}")
            elif part.length and (start is None or end is None or filled(bare[start:end]) < part.length):
                remarks.append(f"Rows where the chat template shortens {part.kind}")
        remarks += self.check_marks(chat, tagger, tagged, marks)
        for remark in dict.fromkeys(remarks):
            self.notes.count(remark, where)

    def check_marks(self, chat: Chat, tagger: Tagger, tagged: str, marks: list[Span]) -> list[str]:
        """Marks decide where loss starts. This tells if they skip part of an answer, or cover a request."""
        marks, trained = [(start, end) for start, end in marks if start < end], set(chat.trained)
        covered, skipped = set(), set()
        message, following, position = None, len(tagged), len(tagged)  # where the next message's parts start
        for tag in reversed(list(tagger.tags.pattern.finditer(tagged)) if marks else []):
            number, before = int(tag[1]) // 2, bisect.bisect_left(marks, (tag.end(),))
            if tagger.parts[number].message != message:
                message, following = tagger.parts[number].message, position
            position = tag.start()
            if before and position < marks[before - 1][1]:
                covered.add(number)
            elif message in trained and before < len(marks) and marks[before][0] < following:
                skipped.add(number)
        remarks = [
            f"Rows with {part.kind} inside the {{% generation %}} marks"
            for part in map(tagger.parts.__getitem__, sorted(covered))
            if part.message is None or chat.messages[part.message]["role"] != "assistant"
        ]
        kinds = (tagger.parts[number].kind for number in sorted(skipped - covered))
        return remarks + [
            f"Rows with {kind} before the {{% generation %}} marks, without loss" for kind in kinds
        ]

    def check_keys(self, chat: Chat, text: str) -> None:
        """A tag in a key such as `channel` might hide its message, so the key is taken away instead."""
        ignored = set()
        for message in chat.messages:
            for key in message.keys() - OWN_KEYS:
                if key not in self.template.words or not self.uses(chat, text, message["role"], key):
                    ignored.add(key)
        self.notes.ignore("Keys of messages that the chat template ignores", ignored)

    def uses(self, chat: Chat, text: str, role: str, key: str) -> bool:
        if (role, key) not in self.used_keys:
            without = [
                {name: value for name, value in message.items() if (message["role"], name) != (role, key)}
                for message in chat.messages
            ]
            try:
                self.used_keys[role, key] = self.template.render(without, chat.tools) != text
            except RowError:
                self.used_keys[role, key] = True
        return self.used_keys[role, key]
