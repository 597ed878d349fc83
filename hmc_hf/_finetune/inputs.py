"""What a run reads before its weights: the tokenizer and the examples."""

import datetime
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.compute as pc
from datasets import Dataset
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hmc_hf._finetune import stopping
from hmc_hf._finetune.data import Examples, load_examples, read_template
from hmc_hf._finetune.options import Options
from hmc_hf._finetune.ranks import on_first, say
from hmc_hf._loading import read_tokenizer
from hmc_hf._quantized.files import Source
from hmc_hf._quantized.other_files import PROCESSOR_FILES


class Inputs(NamedTuple):
    """
    Attributes:
        fingerprint: Of the training tokens and their labels.
        generation: The base's generation config, with the tokens that end the training data's turns.
    """

    tokenizer: PreTrainedTokenizerBase
    rows: Dataset
    held_out: Dataset | None
    fingerprint: str
    generation: dict[str, Any]
    processor_files: dict[str, str]

    def save(self, folder: Path) -> None:
        """Adds to a saved model or adapter what it needs to chat, and to stop."""
        self.tokenizer.save_pretrained(folder)
        stopping.write(self.generation, folder)
        for name, path in self.processor_files.items():
            shutil.copyfile(path, folder / name)


def _check_vocabulary(
    examples: Examples, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> None:
    size = getattr(config.get_text_config(), "vocab_size", None)
    highest = pc.max(pc.list_flatten(examples.dataset.data["input_ids"])).as_py()
    if size is not None and highest >= size:
        raise ValueError(
            f"the data has the token {tokenizer.convert_ids_to_tokens(highest)!r}, whose id is {highest}, "
            f"but the model has {size} embeddings: save it again after resize_token_embeddings"
        )


def read(options: Options, config: PreTrainedConfig, seed: int, today: datetime.date) -> Inputs:
    tokenizer, generation = read_tokenizer(str(options.model)), stopping.read(str(options.model), config)
    known, own_file = stopping.stop_ids(generation), Path(str(options.model), "chat_template.jinja")
    origin = options.chat_template or (own_file if own_file.is_file() else f"of {options.model}")
    source = Source(str(options.model), {})
    processor_files = {name: path for name in PROCESSOR_FILES if (path := source.find(name))}
    if options.chat_template:
        tokenizer.chat_template = read_template(Path(options.chat_template).expanduser())

    def load(title: str, sources: Any, split: str) -> Examples:
        examples = load_examples(
            sources,
            tokenizer,
            max_length=options.max_length,
            split=split,
            today=today,
            stop_ids=known,
            template_name=f"the chat template {origin}",
        )
        _check_vocabulary(examples, tokenizer, config)
        say("\n  ".join((title, *examples.notes)))
        return examples

    examples = load("Training data:", options.data, options.split)
    rows, fingerprint = examples.dataset, examples.fingerprint
    if added := sorted(examples.stop_ids.difference(known)):
        generation = stopping.with_stops(generation, added)
        tokens = " and ".join(map(repr, tokenizer.convert_ids_to_tokens(added)))
        say(f"The result will also stop on {tokens}, which the base's generation config lacks.")
        if options.method == "lora":
            say("transformers and PEFT read only the base's, so pass the adapter's to their generate.")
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
        return Inputs(tokenizer, rows, held_out.dataset, fingerprint, generation, processor_files)
    if not options.eval_fraction:
        return Inputs(tokenizer, rows, None, fingerprint, generation, processor_files)
    count = max(1, round(options.eval_fraction * len(rows)))
    if count >= len(rows):
        raise ValueError(f"--eval-fraction would hold out all {len(rows)} examples")
    parts = rows.train_test_split(count, seed=seed, keep_in_memory=True)
    say(f"{count} of them are held out.")
    return Inputs(tokenizer, parts["train"], parts["test"], fingerprint, generation, processor_files)
