"""Checks a model's small files before transformers or PEFT reads them.

Those follow any path in a file, build whatever it counts, and take a damaged one for absent.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers

from hmc_hf._errors import CheckpointError, reading_file
from hmc_hf._quantized import files
from hmc_hf._quantized.files import Source

MAX_LAYERS, MAX_COUNT, MAX_TOKEN_ID = 1 << 10, 1 << 16, 1 << 22
_LAYERS = re.compile(r"(n|num)_(\w+_)?layers?|(en|de)coder_layers|depths?|layer_replication|\w+_iters")
#: What a config, a model or an adapter builds one at a time. Widths are held against the weights instead.
_COUNTS = re.compile(r"layer|dense|label|expert|head|group|^hc_|virtual_tokens|^r$|rank_pattern")
_WIDTHS = re.compile(r"size|dim|theta")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "added_tokens.json")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_NUMBERS = re.compile(r"temperature|top_[kp]|\w+_(penalty|length|size)|(min|max)_new_tokens|num_\w+")


def _integers(content: object, name: str = "") -> Iterator[tuple[str, int]]:
    """Each with the name of its field, at any depth."""
    if isinstance(content, dict) and name not in ("label2id", "quantization_config"):
        for key, value in content.items():
            yield from _integers(value, name if name == "rank_pattern" else key)
    elif isinstance(content, list):
        for value in content:
            yield from _integers(value, name)
    elif isinstance(content, int):
        yield name, content


def _check_counts(content: Mapping[str, Any], path: str) -> None:
    for name, value in _integers(content):
        if abs(value) > MAX_LAYERS and len(name) < files.MAX_KEY_LENGTH:
            is_count = _COUNTS.search(name) and not _WIDTHS.search(name)
            limit = MAX_LAYERS if _LAYERS.fullmatch(name) else MAX_COUNT if is_count else abs(value)
            if abs(value) > limit:
                raise CheckpointError(f"{path} has {name}={value:,}, and the limit is {limit:,}: correct it")


def _named_files(source: Source, content: Mapping[str, Any], field: str, path: str) -> list[str]:
    """Those that a field lists for other releases of transformers to read."""
    names = content.get(field, [])
    if not isinstance(names, list) or len(names) > 64:
        raise CheckpointError(f"{field} in {path} must be a list of at most 64 files: correct it")
    for name in names:
        files.check_inside(name, f"{field} in {path}")
    return list(filter(None, map(source.find, names)))


def check_config(source: Source) -> str | None:
    """Returns the path of config.json. The source may be that file itself."""
    path = source.name if Path(source.name).is_file() else source.find("config.json")
    if path is None:
        return None
    content = files.read_json(path, holding="a JSON object with a model_type")
    others = _named_files(source, content, "configuration_files", path)
    for own, settings in {path: content, **{other: files.read_json(other) for other in others}}.items():
        _check_counts(settings, own)
        if (weights := settings.get("transformers_weights")) is not None:
            files.check_inside(weights, f"transformers_weights in {own}")
    return path


def _check_token_ids(path: str) -> None:
    """Saving a tokenizer takes memory for every id up to its largest."""
    content = files.read_json(path, files.MAX_TABLE_BYTES)
    model = content.get("model")
    vocabulary = model.get("vocab") if isinstance(model, dict) else content
    ids = vocabulary.values() if isinstance(vocabulary, dict) else ()
    if (largest := max((one for one in ids if isinstance(one, int)), default=0)) > MAX_TOKEN_ID:
        raise CheckpointError(
            f"{path} has the token id {largest:,}, and the limit is {MAX_TOKEN_ID:,}: correct it"
        )


def check_tokenizer(source: Source) -> list[str]:
    """Returns the paths of the files that it found."""
    settings, vocabularies = (
        list(filter(None, map(source.find, names))) for names in (_TOKENIZER_SETTINGS, _VOCABULARIES)
    )
    for path in settings:
        content = files.read_json(path)
        vocabularies += _named_files(source, content, "fast_tokenizer_files", path)
        for field, value in content.items():
            names_a_file = field.endswith("_file") or field in ("vocab", "merges", "init_inputs")
            for name in (value if isinstance(value, list) else [value]) if names_a_file else ():
                # Many published tokenizers still name a file on their author's machine, which does no harm.
                if isinstance(name, str) and any(map(os.path.exists, (name, f"{Path(path).parent}/{name}"))):
                    files.check_inside(name, f"{field} in {path}")
    for path in vocabularies:
        _check_token_ids(path)
    if template := source.find("chat_template.jinja"):
        with reading_file(template, "is not a chat template"):
            files.check_size(template, files.MAX_SETTINGS_BYTES)
            Path(template).read_text(encoding="utf-8")
    return [*settings, *vocabularies]


def read_generation_config(source: Source) -> transformers.GenerationConfig | None:
    """None if there is no such file."""
    if (path := source.find("generation_config.json")) is None:
        return None
    content = files.read_json(path)
    for name, value in content.items():
        if name.endswith("_token_id"):
            fits = all(type(one) is int for one in (value if isinstance(value, list) else [value]))
        else:
            fits = not _NUMBERS.fullmatch(name) or isinstance(value, int | float | list)
        if value is not None and not fits:
            raise CheckpointError(f"{name} in {path} must be a number, not {value!r:.80}: correct it")
    with reading_file(path, "is not a generation config", "correct it"):
        return transformers.GenerationConfig.from_dict(content)


def read_adapter_config(source: Source) -> dict[str, Any] | None:
    if (path := source.find("adapter_config.json")) is None:
        return None
    content = files.read_json(path)
    _check_counts(content, path)
    return content


def check_adapter(source: Source) -> tuple[str, list[str]]:
    """Returns the names of its two files, for a message, and its keys."""
    content = read_adapter_config(source)
    weights = next(filter(None, map(source.find, _ADAPTER_WEIGHTS)), None)
    if content is None or weights is None:
        lacking = "adapter_config.json" if content is None else _ADAPTER_WEIGHTS[0]
        raise CheckpointError(f"{source.name} has no {lacking}: download or save the adapter again")
    entries = files.read_headers([weights])
    shapes = [entry.shape for entry in entries.values() if entry.nbytes]
    widest = max((size for shape in shapes for size in shape), default=0)
    rank = max((value for name, value in _integers(content) if name in ("r", "rank_pattern")), default=0)
    if content.get("peft_type") == "LORA" and rank > widest:
        raise CheckpointError(
            f"adapter_config.json has a rank of {rank:,}, which nothing in {weights} has: restore the config "
            "that came with these weights"
        )
    return f"{weights} with its adapter_config.json", list(entries)
