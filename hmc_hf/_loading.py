"""Finds a model's config and class from what a user typed."""

from typing import Any

import transformers

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")


def read_config(name: str) -> Any:
    """The config of a hub name, a folder or a JSON file. Code that comes with a model is never run."""
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        raise
    except Exception as error:  # transformers lets a malformed file fail with any type
        raise ValueError(f"what {name} holds is not a model config: {error}") from error


def auto_class(config: Any) -> Any:
    """The class that builds this config's model, with its language head if it has one."""
    for auto in (getattr(transformers, name) for name in _AUTO_CLASSES):
        if type(config) in auto._model_mapping:
            return auto
    raise ValueError(f"transformers {transformers.__version__} has no model for {config.model_type!r}")


def named_class(config: Any) -> Any:
    """The class that saved this config, if transformers has it.

    It may have towers or a head that others lack.
    """
    found = getattr(transformers, (config.architectures or ["-"])[0], None)
    return found if getattr(found, "config_class", None) is type(config) else None
