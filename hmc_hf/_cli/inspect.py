"""Say whether a model will run here, how fast, and what patch_model would do, without loading its weights."""

import argparse
import contextlib
import warnings
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from hmc_cli.options import parse_size
from hmc_hf import FallbackWarning, _machine, patch_model, patch_report
from hmc_hf._estimates import advice, census, rates, storage
from hmc_hf._estimates.costs import Setting
from hmc_hf._loading import auto_class, meta_model, read_config
from hmc_hf._named import resolve
from hmc_hf._quantized import formats, reading
from hmc_hf._quantized.files import Entry, Source, read_headers


def _files(name: str, config: PreTrainedConfig) -> tuple[formats.Format | None, dict[str, Entry]]:
    """The headers of those that are on this machine. No weights are downloaded."""
    if not Path(name).is_file():
        source = Source(name, {"local_files_only": True})
        with contextlib.nullcontext() if Path(name).is_dir() else contextlib.suppress(OSError):
            if paths := formats.weight_files(source, config, format := formats.detect(source, config)):
                return format, read_headers(paths)
    return None, {}


def _estimate(args: argparse.Namespace, name: str, config: PreTrainedConfig, counts: census.Census) -> None:
    format, entries = _files(name, config)
    dtype = config.dtype if isinstance(config.dtype, torch.dtype) else reading.usual_dtype(entries)
    storages = [storage.as_stored(meta_model(config, len(entries)), entries, format, dtype)]
    if format is None:
        storages += storage.as_quantized(dtype)
    if not entries and getattr(config, "quantization_config", None):
        print("It is quantized, and its files are not here. Go by the row of the nearest format.")
    paths = list(dict.fromkeys(entry.path for entry in entries.values()))
    disk, available = rates.disk(paths) if paths else None, _machine.available_bytes()
    settings = [Setting(counts, one, None, args.tokens, available, disk) for one in storages]
    asked = args.max_resident and parse_size(args.max_resident)
    rate = f"its disk reads {disk.cold / 1e9:.1f} GB/s" if disk else "its disk is not timed without the files"
    print(f"\nEstimates for {_machine.processor()}. It has {available / 1e9:.1f} GB free, and {rate}.")
    print(f"LoRA has rank {args.lora_r}, {args.tokens:,} tokens a step, and checkpointing.\n")
    print(
        advice.table(
            settings, format.name if format else str(dtype).removeprefix("torch."), asked, args.lora_r
        )
    )
    print("", *advice.commands(name, settings, asked, args.lora_r), sep="\n")


def run(args: argparse.Namespace) -> int:
    config = read_config((named := resolve(args.model, args.base)).weights)
    if named.adapter:
        trained = f", which it was trained on in {named.format}" if named.format else ""
        print(f"{args.model} is an adapter. This is about its base, {named.weights}{trained}.")
    model = meta_model(config, loader=auto_class(config))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # the report gives the same reasons
        report = patch_report(patch_model(model))
        print(f"{type(model).__name__}, {model.num_parameters():,} parameters, as it would run on this CPU\n")
        print(report)
        if not any(row.kind in ("gate", "experts") for row in report.rows):
            print("This model has no gates or experts.")
        if getattr(config, "quantization_config", None):
            print("This checkpoint is quantized. hmc_hf.from_pretrained keeps its weights packed.")
        if model.can_generate() and not getattr(config, "is_encoder_decoder", False):
            counts = census.take(model, report, args.tokens)
            print(advice.coverage(counts, args.tokens))
            _estimate(args, named.weights, config, counts)
    return 0
