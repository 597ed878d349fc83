"""How the common trainers say that a message has no loss."""

from typing import Any

from hmc_hf._finetune.data.cells import is_empty
from hmc_hf._finetune.data.rows import RowError

#: Each key, and the value of it that gives loss.
FLAGS = {
    **dict.fromkeys(("weight", "loss", "loss_scale", "loss_weight"), True),  # OpenAI, ms-swift, LLaMA-Factory
    **dict.fromkeys(("train", "training", "trainable", "learn"), True),  # axolotl, Tinker
    **dict.fromkeys(("loss_mask", "step_loss_mask", "compute_loss", "calculate_loss", "has_loss"), True),
    **dict.fromkeys(("masked", "no_loss", "ignore_loss", "skip_loss"), False),  # torchtune has the first
}
#: These may also be numbers or names that have nothing to do with loss.
UNCLEAR = {
    "label": "Some trainers mean loss by it, and others a rating.",
    "mask": "Some trainers mean loss by it, and others none.",
}
#: axolotl's ranges of characters.
RANGES = ("train_detail", "training_detail")
#: The keys that may also be columns, for a whole row.
ROW_FLAGS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "train")
WORDS = {"true": 1, "false": 0}


def as_switch(value: object) -> bool | None:
    """A cell of a table has it as text."""
    if not isinstance(value, str | int | float):
        return None
    try:
        text = str(value).strip().lower()
        number = float(WORDS.get(text, text))
    except ValueError:
        return None
    return bool(number) if number in (0, 1) else None


def take_flag(message: dict[str, Any], what: str) -> bool | None:
    """Removes the keys that say whether a message has loss. Gives None if none does."""
    for key in (key for key in RANGES if not is_empty(message.pop(key, None))):
        raise RowError(f'{what} has {key!r}, but loss is for a whole message. Use "weight": 1 or 0.')
    for key in (key for key in UNCLEAR if as_switch(message.get(key)) is not None):
        raise RowError(f'{what} has {key!r}. {UNCLEAR[key]} Use "weight": 1 for loss and 0 for none.')
    said = {}
    for key in [key for key in message if key in FLAGS]:
        if not is_empty(value := message.pop(key)):
            if (switch := as_switch(value)) is None:
                on = int(FLAGS[key])
                raise RowError(
                    f"a message has the {key} {value!r:.20}. Use {on} for loss and {1 - on} for none."
                )
            said[key] = switch == FLAGS[key]
    if len(set(said.values())) > 1:
        raise RowError(f"{' and '.join(map(repr, said))} disagree on whether {what} has loss. Keep one.")
    return next(iter(said.values()), None)


def is_switched_off(fields: dict[str, Any]) -> str | None:
    """The column that takes all loss from a row, if any."""
    for key in ROW_FLAGS:
        if isinstance(value := fields.get(key), list) and value:
            raise RowError(f'the column {key!r} is a list. Give each message its "weight", 1 or 0, instead.')
        if as_switch(value) is False:
            return key
    return None
