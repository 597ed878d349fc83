"""Tells whether a base model is the same, wherever it lies and however its weights are cut into shards."""

import json
from collections.abc import Iterator
from pathlib import Path

import xxhash
from accelerate import PartialState
from transformers import PreTrainedConfig

from hmc_hf._finetune.ranks import on_each
from hmc_hf._quantized import formats
from hmc_hf._quantized.files import Source, is_pickled, read_headers

_BLOCK = 1 << 24
#: What saving the same model again may change.
_INCIDENTAL = ("transformers_version", "_name_or_path", "transformers_weights")

Span = tuple[str, str, int, int]  # what it is, its file, its first byte and its end


def _spans(source: Source, config: PreTrainedConfig) -> Iterator[Span]:
    paths = formats.weight_files(source, config, formats.detect(source, config))
    read_headers(paths)  # it names a file that is damaged
    for path in paths:
        if is_pickled(path):
            yield Path(path).name, path, 0, Path(path).stat().st_size
            continue
        with Path(path).open("rb") as file:
            header, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
        header.pop("__metadata__", None)
        for key, entry in header.items():
            first, end = entry["data_offsets"]
            yield f"{key} {entry['dtype']} {entry['shape']}", path, start + first, start + end


def _digest(title: str, path: str, first: int, end: int) -> str:
    digest = xxhash.xxh3_128(title.encode())
    with Path(path).open("rb", buffering=0) as file:
        file.seek(first)
        for start in range(first, end, _BLOCK):
            digest.update(file.read(min(_BLOCK, end - start)))
    return digest.hexdigest()


def of_base(name: str, config: PreTrainedConfig) -> dict[str, str]:
    """Every process takes part, and reads its share of the tensors."""
    source, state = Source(name, {}), PartialState()

    def share() -> list[str]:
        spans = sorted(_spans(source, config))[state.process_index :: state.num_processes]
        return [_digest(*span) for span in sorted(spans, key=lambda span: span[1:])]

    digests = sorted(digest for part in on_each(share) for digest in part)
    fields = {
        key: value for key, value in (source.read_json("config.json") or {}).items() if key not in _INCIDENTAL
    }
    parts = {"weights": digests, "config": fields}
    return {
        key: xxhash.xxh3_128_hexdigest(json.dumps(part, sort_keys=True).encode())
        for key, part in parts.items()
    }
