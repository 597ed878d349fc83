"""Whether a command must leave a model's experts on disk."""

import math
from collections.abc import Callable

import torch
from transformers import PreTrainedConfig

from hmc_cli.options import AUTO
from hmc_hf import _machine
from hmc_hf._loading import meta_model
from hmc_hf._named import Named
from hmc_hf._quantized import formats
from hmc_hf._quantized.files import FLOATS, Source, read_headers
from hmc_patches.modules import experts

#: Of the free memory, the most that weights may take. Activations need the rest.
_WEIGHTS_SHARE = 0.85


def _shortage(name: str, config: PreTrainedConfig, dtype: str, device: torch.device | None) -> str | None:
    source = Source(name, {})
    format = formats.detect(source, config)
    entries = read_headers(formats.weight_files(source, config, format))
    is_cast = dtype != "auto" and format is None
    size = sum(
        math.prod(one.shape) * getattr(torch, dtype).itemsize
        if is_cast and one.dtype in FLOATS
        else one.nbytes
        for one in entries.values()
    )
    on_cpu = device is None or device.type == "cpu"
    free = _machine.available_bytes() if on_cpu else torch.get_device_module(device).mem_get_info(device)[0]
    if size <= _WEIGHTS_SHARE * free or not any(
        map(experts.recognises, meta_model(config, len(entries)).modules())
    ):
        return None
    where = "" if on_cpu else f" on {device}"
    return f"The weights take {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free{where}"


def choose(
    asked: str | None,
    named: Named,
    config: PreTrainedConfig,
    dtype: str,
    device: torch.device | None,
    say: Callable[[str], object],
) -> str | None:
    """A command's `max_resident`, given its flags."""
    quantizes = named.format is not None and not formats.detect(Source(named.weights, {}), config)
    if asked and quantizes and not named.adapter:
        raise ValueError(
            "--max-resident runs the experts as they are stored: use hmc-hf quantize, not --quantize"
        )
    if asked or not (shortage := _shortage(named.weights, config, dtype, device)):
        return asked
    if quantizes:
        say(f"{shortage}. --quantize loads them first, which hmc-hf quantize does not need to.")
        return None
    say(f"{shortage}, so the experts stay on disk, as with --max-resident {AUTO}.")
    return AUTO
