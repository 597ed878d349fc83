"""The tokens that end a turn under a chat template, as small conversations show them."""

import re
from collections.abc import Collection
from typing import NamedTuple

from hmc_hf._finetune.data.layouts import Chat
from hmc_hf._finetune.data.messages import Message
from hmc_hf._finetune.data.rows import RowError
from hmc_hf._finetune.data.turns import TOOLS, Turns

SPACE = re.compile(r"\s*")
IDS = ("call00001", "call00002")  # Mistral's templates want nine characters


class Sample(NamedTuple):
    """The added tokens of one turn."""

    inside: list[str]
    last: str | None  # if the template ends the turn with it
    following: str | None


def said(role: str, **more: object) -> Message:
    return {"role": role, "content": "x", **more}


def calls(count: int) -> tuple[Message, list[Message]]:
    """A turn that calls tools, and the results."""
    made = [
        {"id": one, "type": "function", "function": {"name": "f", "arguments": {"x": "x"}}} for one in IDS
    ]
    results = [said("tool", name="f", tool_call_id=one) for one in IDS]
    return said("assistant", content="", tool_calls=made[:count]), results[:count]


class Endings:
    """
    Attributes:
        stops: The tokens on which generation may stop. One that the template also writes inside a turn, as
            GPT-OSS's `<|end|>` after reasoning, is not among them unless nothing else ends the turn.
        answer: The one that ends a last answer.
        missing: What a last turn lacks, by whether it calls tools.
    """

    def __init__(self, turns: Turns | None, known: Collection[str], eos: str | None) -> None:
        """Without `turns`, there are only the `known` tokens of the generation config, and EOS."""
        self.turns, self.answer = turns, None
        self.stops = {*known, eos} if eos else set(known)
        self.missing: dict[bool, str] = {}
        if turns is None:
            return
        answer = self.samples(turns, said("assistant"), [said("user")])
        call = self.samples(turns, *calls(2)) or self.samples(turns, *calls(1))
        thought = self.samples(turns, said("assistant", reasoning_content="x"), [said("user")])
        inside = {token for sample in (*answer, *call, *thought) for token in sample.inside} - {*known}
        if answer:
            self.answer = self.settle(answer, inside - {answer[0].last}, eos, is_call=False)
        if call:
            self.settle(call, inside - {self.answer}, self.answer or eos, is_call=True)

    def settle(
        self, samples: list[Sample], inside: Collection[str], spare: str | None, is_call: bool
    ) -> str | None:
        """Finds and records what ends one kind of turn. `spare` does if the template has nothing for it."""
        ending, *earlier = (sample.last for sample in samples)
        self.stops.update(token for token in (ending, *earlier) if token and token not in inside)
        if ending not in self.stops:  # GLM's turns end only when the next one opens
            opener = next(
                (one for one in (samples[-1].following, *earlier) if one and one not in inside), None
            )
            if added := opener or (None if ending else spare):
                ending = self.missing[is_call] = added
        if ending:
            self.stops.add(ending)
        return ending

    def samples(self, turns: Turns, turn: Message, following: list[Message]) -> list[Sample]:
        """As the last turn and as an earlier one, as far as the template takes them."""
        samples = []
        opening = [said(message["role"]) for message in turns.opening]
        for rest in ([], [*following, said("assistant")]):
            chat = Chat([*opening, turn, *rest], [len(opening)], TOOLS if "tool_calls" in turn else None)
            try:
                text, _ = turns.template.adapt(chat)
                start, end = next(turns.find(chat, text, len(text)))
            except (RowError, StopIteration):
                break
            found = list(turns.token.finditer(text, start, end))
            last = found.pop()[0] if turns.closes and found and found[-1].end() == end else None
            after = self.token_after(text, end)
            samples.append(Sample([one[0] for one in found], last, (after and after[0]) or None))
        return samples

    def token_after(self, text: str, end: int) -> re.Match[str] | None:
        space = SPACE.match(text, end)
        return self.turns.token.match(text, space.end()) if self.turns and space else None

    def is_stopped(self, text: str, start: int, end: int) -> bool:
        return text[start:end].rstrip().endswith(tuple(self.stops))

    def first_stop(self, text: str, start: int, end: int) -> int:
        """Where generation from `start` would end, at the latest at `end`."""
        places = ((text.find(stop, start, end), len(stop)) for stop in self.stops)
        return min((place + length for place, length in places if place >= 0), default=end)

    def extended(self, text: str, start: int, end: int) -> int:
        """A turn's end, with the token after it if that is what ends it."""
        if self.is_stopped(text, start, end) or not (after := self.token_after(text, end)):
            return end
        return after.end() if after[0] in self.stops or (self.turns and not self.turns.closes) else end
