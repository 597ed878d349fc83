"""What a run reads before its weights: the tokenizer and the examples."""

import datetime
from pathlib import Path
from typing import Any, NamedTuple

from hmc_hf._finetune.data import load_examples
from hmc_hf._finetune.options import Options
from hmc_hf._finetune.ranks import on_first, say
from hmc_hf._loading import read_tokenizer


class Inputs(NamedTuple):
    """
    Attributes:
        fingerprint: Of the training tokens and their labels.
    """

    tokenizer: Any
    rows: Any
    held_out: Any
    fingerprint: str

    def save(self, folder: Path, model: Any) -> None:
        """Adds to a saved model or adapter what it needs to chat."""
        self.tokenizer.save_pretrained(folder)


def read(options: Options, config: Any, seed: int, today: datetime.date) -> Inputs:
    tokenizer = read_tokenizer(str(options.model))
    if options.chat_template:
        tokenizer.chat_template = Path(options.chat_template).read_text(encoding="utf-8-sig")

    def load(title: str, sources: Any, split: str) -> Any:
        examples = load_examples(sources, tokenizer, max_length=options.max_length, split=split, today=today)
        say("\n  ".join((title, *examples.notes)))
        return examples

    examples = load("Training data:", options.data, options.split)
    rows, fingerprint = examples.dataset, examples.fingerprint
    if on_first(lambda: fingerprint) != fingerprint:
        raise ValueError("this process read other training data than the first: give all the same files")
    if options.eval_data or options.eval_split:
        held_out = load("Held-out data:", options.eval_data or options.data, options.eval_split or "test")
        if held_out.fingerprint == fingerprint and not options.eval_data:
            raise ValueError(
                f"--data has no separate split {options.eval_split!r}: give --eval-data or --eval-fraction"
            )
        if held_out.fingerprint == fingerprint:
            say("That is the training data, so eval_loss says nothing of unseen text.")
        return Inputs(tokenizer, rows, held_out.dataset, fingerprint)
    if not options.eval_fraction:
        return Inputs(tokenizer, rows, None, fingerprint)
    count = max(1, round(options.eval_fraction * len(rows)))
    if count >= len(rows):
        raise ValueError(f"--eval-fraction would hold out all {len(rows)} examples")
    parts = rows.train_test_split(count, seed=seed, keep_in_memory=True)
    say(f"{count} of them are held out.")
    return Inputs(tokenizer, parts["train"], parts["test"], fingerprint)
