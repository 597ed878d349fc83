"""Conversations and templates for the tests of fine-tuning data, and a view of where the loss falls."""

import itertools
import json

from hmc_hf._finetune.data import load_examples
from tests.tiny_tokenizer import tiny_tokenizer

END = "<|im_end|>"
HEADER = "{{ '<|im_start|>' + m.role + '\n' }}"
FOOTER = "{{ '<|im_end|>\n' }}"
TOKENIZER = tiny_tokenizer()


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


SYSTEM = {"role": "system", "content": "S"}
CHAT = [SYSTEM, user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]


def each(body, prompt="<|im_start|>assistant\n", last=""):
    return (
        "{% for m in messages %}" + body + "{% endfor %}"
        "{% if add_generation_prompt %}{{ '" + prompt + "' }}{% else %}" + last + "{% endif %}"
    )


def learned(tokenizer, labels):
    runs = itertools.groupby(labels, lambda label: label != -100)
    return [tokenizer.decode(list(run)) for has_loss, run in runs if has_loss]


class Loaded:
    """The first example of these rows."""

    def __init__(self, folder, *rows, tokenizer=TOKENIZER, max_length=10**9, **options):
        path = folder / "a.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        examples = load_examples([str(path)], tokenizer, max_length=max_length, **options)
        self.rows, self.fingerprint = examples.dataset, examples.fingerprint
        self.notes = "\n".join(examples.notes)
        self.stops = set(tokenizer.convert_ids_to_tokens(list(examples.stop_ids)))
        self.ids, self.labels = (examples.dataset[0][column] for column in ("input_ids", "labels"))
        self.text, self.learned = tokenizer.decode(self.ids), learned(tokenizer, self.labels)
        assert self.labels[0] == -100
        assert all(label in (-100, token) for token, label in zip(self.ids, self.labels, strict=True))
