"""Gives a saved adapter names that PEFT can load.

PEFT saves the names in memory, but loads through the renamings that are meant for the base model's files. In
a few families, such as Laguna, those also fit the names in memory, and would lose the weights.
"""

from pathlib import Path
from typing import Any

from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

_PREFIX = "base_model.model."


def make_loadable(base: PreTrainedModel, folder: Path) -> None:
    renamings = [step for step in get_model_conversion_mapping(base) if isinstance(step, WeightRenaming)]

    def renamed(key: str, steps: list[Any]) -> str:
        return _PREFIX + rename_source_key(key.removeprefix(_PREFIX), steps, [])[0]

    def on_disk(key: str) -> str:
        if ".lora_" not in key or renamed(key, renamings) == key:
            return key
        undone = [step.reverse_transform() for step in reversed(renamings)]
        tries = (renamed(key, steps) for steps in (*([step] for step in undone), undone))
        return next((name for name in tries if renamed(name, renamings) == key), key)

    path = folder / SAFETENSORS_WEIGHTS_NAME
    with safe_open(path, "pt") as file:
        names, metadata = {key: on_disk(key) for key in file.keys()}, file.metadata()  # noqa: SIM118
    if any(key != name for key, name in names.items()):
        save_file({names[key]: value.clone() for key, value in load_file(path).items()}, path, metadata)
