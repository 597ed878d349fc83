"""Rows that are for another kind of training, and would teach the wrong thing as plain examples."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from hmc_hf._finetune.data.cells import is_empty
from hmc_hf._finetune.data.loss_flags import as_switch
from hmc_hf._finetune.data.rows import RowError

MEDIA_COLUMNS = (
    *(kind + end for kind in ("image", "video", "audio") for end in ("", "s", "_url", "_path")),
    "pixel_values",
)
MEDIA_FILE = re.compile(r"(?i)\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac|ogg|avi|mov|mkv|webm)\Z")
PAIRS = (
    *("chosen", "rejected", "chosen_response", "rejected_response", "response_chosen", "response_rejected"),
    *("chosen_messages", "rejected_messages", "preferred_output", "non_preferred_output", "response_j"),
)

Fields = dict[str, Any]


def is_answer(value: object, fields: Fields, read: tuple[str, ...]) -> bool:
    return as_switch(value) is None or not read  # a flag is what is left of a filter


def is_rating(value: object, fields: Fields, read: tuple[str, ...]) -> bool:
    # A text's class says nothing against it.
    return as_switch(value) is not None and read not in ((), ("text",))


def is_media(value: object, fields: Fields, read: tuple[str, ...]) -> bool:
    if isinstance(value, int | float):  # a count, or a flag
        return False
    return read != ("text",) or not isinstance(value, str) or bool(MEDIA_FILE.search(value[-8:]))


def is_unread(value: object, fields: Fields, read: tuple[str, ...]) -> bool:
    return not read


def has_labels(value: object, fields: Fields, read: tuple[str, ...]) -> bool:
    return not read or not is_empty(fields.get("labels"))


class Job(NamedTuple):
    columns: tuple[str, ...]
    #: Given a column's value, all of the row, and the columns that it would be read from.
    fits: Callable[[Any, Fields, tuple[str, ...]], bool]
    advice: str


MEDIA = Job(
    MEDIA_COLUMNS,
    is_media,
    "This is vision or audio data, which TRL's SFTTrainer takes with the model's processor. "
    "To train on the text alone, remove the rest.",
)
#: The first that fits wins.
JOBS = (
    Job(
        PAIRS,
        is_answer,
        "This is preference data, which TRL's DPOTrainer and RewardTrainer take. "
        "To train on the chosen answers, save them alone as messages.",
    ),
    Job(
        ("label", "kto_tag"),
        is_rating,
        "This is unpaired preference data, with good and bad answers, which TRL's KTOTrainer takes. "
        "To train on the good ones, keep only those rows and remove the column.",
    ),
    Job(
        ("completions",),
        has_labels,
        "This is stepwise supervision or a set of rated answers, which TRL's PRMTrainer or RewardTrainer "
        "takes. To train on the right answers, save each as a completion.",
    ),
    Job(
        ("input_ids",),
        has_labels,
        "This is tokenized data, which transformers' Trainer and TRL's SFTTrainer take. "
        "Give the text that it was made from, without the ids and labels.",
    ),
    MEDIA,
    Job(
        ("segments",),
        is_unread,
        "This is template-free data, which axolotl takes. Save it as messages, or as prompt and completion.",
    ),
    Job(
        ("anchor", "positive", "negative", "sentence1"),
        is_unread,
        "This is data for an embedding model, which SentenceTransformerTrainer takes.",
    ),
)
PROMPT_ONLY = "Prompts without answers are for reinforcement learning, as in TRL's GRPOTrainer."
COLUMNS = {"labels"}.union(*(job.columns for job in JOBS))


def refuse(fields: Fields, read: tuple[str, ...]) -> None:
    """`read` has the columns that would make the example, and is empty if none fit."""
    for job in JOBS if not COLUMNS.isdisjoint(fields) else ():
        filled = (name for name in job.columns if not is_empty(fields.get(name)))
        if names := [repr(name) for name in filled if job.fits(fields[name], fields, read)]:
            raise RowError(f"the row has {' and '.join(names)}. {job.advice}")
