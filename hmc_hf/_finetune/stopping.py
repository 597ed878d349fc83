"""The generation config, which says on which tokens a model stops."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils import GENERATION_CONFIG_NAME

from hmc_hf._quantized.files import Source


def stop_ids(settings: dict[str, Any]) -> list[int]:
    ids = settings.get("eos_token_id")
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def read(model: str, config: PreTrainedConfig) -> dict[str, Any]:
    """As the model's file has it. What it does not say about stopping comes from the model's config."""
    source, implied = Source(model, {}), GenerationConfig.from_model_config(config).to_diff_dict()
    settings = source.read_json(GENERATION_CONFIG_NAME)
    settings = implied if settings is None else settings
    settings.pop("_from_model_config", None)  # it lets the model's config override the file
    try:
        if not all(type(one) is int for one in stop_ids(settings)):
            raise ValueError(f"eos_token_id is {settings['eos_token_id']!r:.40}, and not ids of tokens")
        GenerationConfig.from_dict(dict(settings))
    except Exception as error:  # transformers lets a malformed file fail with any type
        path = source.find(GENERATION_CONFIG_NAME) or model
        raise ValueError(f"{path} is no valid generation config ({error}): correct or remove it") from error
    return settings if stop_ids(settings) else with_stops(settings, stop_ids(implied))


def with_stops(settings: dict[str, Any], more: Iterable[int]) -> dict[str, Any]:
    """The model's own come first, since `generate` pads with the first if it has no padding token."""
    own = stop_ids(settings)
    added = [one for one in more if one not in own]
    return settings | {"eos_token_id": own + added} if added else settings


def write(settings: dict[str, Any], folder: Path) -> None:
    """transformers would refuse to save a changed config with, say, a temperature but no sampling."""
    (folder / GENERATION_CONFIG_NAME).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
