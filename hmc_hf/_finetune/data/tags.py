"""Numbered tags, which go into a conversation to show where the chat template puts its parts."""

import hashlib
import re


class Tags:
    """They are letters and digits, which no template escapes or trims, and `text` has none of them."""

    def __init__(self, text: str) -> None:
        self.stem = "zqj"
        if self.stem in text:
            self.stem += hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
        self.pattern = re.compile(rf"{self.stem}(\d+)x")

    def tag(self, number: int) -> str:
        return f"{self.stem}{number}x"

    def strip(self, tagged: str) -> tuple[str, dict[int, int]]:
        """The text without its tags, and where in that each was last, in the order of the text."""
        places: dict[int, int] = {}
        pieces, position = self.pattern.split(tagged), 0
        for before, number in zip(pieces[::2], map(int, pieces[1::2]), strict=False):
            position += len(before)
            places.pop(number, None)
            places[number] = position
        return "".join(pieces[::2]), places
