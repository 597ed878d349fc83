"""Prints examples as the model will see them."""

import itertools
import os
import sys
from collections.abc import Iterator

from transformers import PreTrainedTokenizerBase

from hmc_hf._finetune.data.encoding import NO_LOSS
from hmc_hf._finetune.data.rows import printable
from hmc_hf._finetune.inputs import Inputs

#: How many tokens before a run are decoded with it, since a token's leading space may depend on them.
CONTEXT = 4


def runs(tokenizer: PreTrainedTokenizerBase, ids: list[int], labels: list[int]) -> Iterator[tuple[bool, str]]:
    """The text between one change of loss and the next."""

    def decode(start: int, end: int) -> str:
        return tokenizer.decode(ids[start:end], skip_special_tokens=False, clean_up_tokenization_spaces=False)

    start = 0
    for has_loss, run in itertools.groupby(labels, lambda label: label != NO_LOSS):
        first, end = max(0, start - CONTEXT), start + len(list(run))
        before, text = decode(first, start), decode(first, end)
        yield has_loss, text[len(before) :] if text.startswith(before) else decode(start, end)
        start = end


def lines(inputs: Inputs, count: int) -> Iterator[str]:
    """The margin says what has loss. No text can imitate it, since all of an example is between bars."""
    for number in range(min(count, len(inputs.rows))):
        ids, labels = (row := inputs.rows[number])["input_ids"], row["labels"]
        with_loss = sum(label != NO_LOSS for label in labels)
        yield f"Example {number + 1:,} of {len(inputs.rows):,}: {len(ids):,} tokens, {with_loss:,} with loss"
        for has_loss, text in runs(inputs.tokenizer, ids, labels):
            for line in filter(None, text.replace("\\", "\\\\").replace("\n", "\\n\n").split("\n")):
                yield f"{'loss' if has_loss else '':4} |{printable(line)}|"
        yield ""


def show(inputs: Inputs, count: int) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for line in lines(inputs, count):
            print(line.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:  # `head` has seen enough. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
