"""What a checkpoint's config says about its format, and what ours says."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from hmc_hf._errors import reading_file
from hmc_hf._quantized.files import INDEX, MAX_TABLE_BYTES, CheckpointError, Source, write_json
from hmc_kernels._core.quantized import BLOCK, ROWWISE
from hmc_patches.core.weights import SCALE

VERSION_KEY, VERSION = "hmc_hf_format_version", 1
#: transformers only warns of scales that it cannot place, but it raises on an unknown `scale_fmt`, and quotes
#: it.
_OURS_ONLY = "ue8m0 (open this checkpoint with hmc_hf.from_pretrained)"
_MODELOPT_FILE, _MODELSLIM_FILE = "hf_quant_config.json", "quant_model_description.json"
_MODELSLIM_WEIGHTS = "quant_model_weights.safetensors"
_MODELSLIM_LABEL = "W8A8_MXFP8"
_LARGEST_BLOCK = 1 << 12  # along one axis. Dequantizing pads a weight to whole blocks.
_STACK = re.compile(r"\.experts\.\w+_proj$")
_KNOWN = "MXFP8 (transformers, ModelOpt, compressed-tensors, msmodelslim), block-scaled FP8 and MXFP4"
#: vLLM multiplies by each of these sets as one matrix.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa"))


class Format(NamedTuple):
    """
    Attributes:
        name: "mxfp8", "fp8" or "mxfp4".
        block: The outputs and inputs that share the scale of an 8-bit weight.
        config: The checkpoint's own `quantization_config`.
        weights: The name of the weights' file, where it is not the usual one.
    """

    name: str
    block: tuple[int, int] = ROWWISE
    config: dict[str, Any] | None = None
    weights: str | None = None


def _expect(where: str, settings: object, **allowed: Sequence[object]) -> None:
    for key, values in allowed.items():
        value = settings.get(key) if isinstance(settings, dict) else None
        if value not in values:
            raise CheckpointError(
                f"{where} has {key}={value!r:.80}, which hmc_hf cannot load. It reads {_KNOWN}."
            )


def _from_config(settings: dict[str, Any]) -> Format:
    where, method = "quantization_config in config.json", settings.get("quant_method")
    version = settings.get(VERSION_KEY, VERSION)
    if version not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{where} has {VERSION_KEY}={version!r}, and this hmc_hf reads up to {VERSION}: upgrade it"
        )
    _expect(where, settings, quant_method=("mxfp8", "modelopt", "compressed-tensors", "fp8", "mxfp4"))
    _expect(where, settings, activation_scheme=(None, "dynamic"))
    if method == "mxfp4":
        return Format("mxfp4", config=settings)
    if method == "fp8":
        _expect(where, settings, scale_fmt=(None, "float", "ue8m0"), expert_dtype=(None, "fp8", "fp4"))
        block: Any = settings.get("weight_block_size")
        is_pair = isinstance(block, list | tuple) and len(block) == 2
        in_range = is_pair and all(type(n) is int and 0 < n <= _LARGEST_BLOCK for n in block)
        if not in_range or block[1] % BLOCK:
            _expect(where, settings, weight_block_size=())
        return Format("fp8", (block[0], block[1]), settings)
    if method == "mxfp8":
        _expect(
            where,
            settings,
            scale_fmt=(None, "ue8m0", _OURS_ONLY),
            weight_block_size=(None, [*ROWWISE], ROWWISE),
        )
    elif method == "modelopt":
        _expect(where, settings.get("quantization", settings), quant_algo=("MXFP8",))
    else:
        _expect(where, settings, format=("mxfp8-quantized",), quantization_status=("compressed", None))
        _expect(where, settings, transform_config=(None, {}))
        for group in (settings.get("config_groups") or {}).values():
            _expect(where, group.get("weights"), num_bits=(8,), type=("float",), group_size=(BLOCK,))
    return Format("mxfp8")


def _from_modelslim(source: Source, description: dict[str, Any]) -> Format:
    settings = ("version", "model_quant_type", "group_size", "metadata", "optional")
    _expect(_MODELSLIM_FILE, description, model_quant_type=(None, _MODELSLIM_LABEL), group_size=(None, BLOCK))
    for key in ("metadata", "optional"):
        _expect(f"{key} in {_MODELSLIM_FILE}", description.get(key), quarot=(None,))
    labels: dict[str, Any] = {key: (_MODELSLIM_LABEL, "FLOAT") for key in description if key not in settings}
    _expect(_MODELSLIM_FILE, description, **labels)
    names = (_MODELSLIM_WEIGHTS, _MODELSLIM_WEIGHTS + INDEX)
    return Format("mxfp8", weights=next((name for name in names if source.find(name)), None))


def weight_files(source: Source, config: PreTrainedConfig, format: Format | None) -> list[str]:
    return source.shards(format.weights) if format and format.weights else source.weights(config)


def detect(source: Source, config: PreTrainedConfig) -> Format | None:
    """None for a checkpoint that claims no quantization."""
    text = config.get_text_config(decoder=True)
    if settings := getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None):
        settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
        if not isinstance(settings, dict):
            raise CheckpointError(f"quantization_config in config.json must be an object, not {settings!r}")
        with reading_file(f"quantization_config in the config.json of {source.name}", "is malformed"):
            return _from_config(settings)
    if (older := source.read_json(_MODELOPT_FILE)) is not None:
        _expect(_MODELOPT_FILE, older.get("quantization"), quant_algo=("MXFP8",))
        return Format("mxfp8")
    if (description := source.read_json(_MODELSLIM_FILE, MAX_TABLE_BYTES)) is not None:
        return _from_modelslim(source, description)
    return None


def our_settings(unquantized: Iterable[str], opens_in_stock: bool) -> dict[str, Any]:
    return {
        "quant_method": "mxfp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [*ROWWISE],
        "scale_fmt": "ue8m0" if opens_in_stock else _OURS_ONLY,
        "modules_to_not_convert": sorted(set(unquantized)),
        VERSION_KEY: VERSION,
    }


def plain_modules(shapes: Mapping[str, Sequence[int]], quantized: Iterable[str]) -> set[str]:
    """The linear layers and stacked experts among these keys that are not quantized."""
    taken = {key + end for key in quantized for end in ("", SCALE)}
    return {
        key.rpartition(".")[0]
        for key, shape in shapes.items()
        if key not in taken and len(shape) > 1 and (key.endswith(".weight") or _STACK.search(key))
    }


def vllm_exclusions(
    shapes: Mapping[str, Sequence[int]], quantized: Collection[str], tied: Iterable[str]
) -> list[str]:
    """vLLM takes every linear layer that is not listed for quantized.

    A tied head is one, though no file has it.
    """
    in_mxfp8 = {key.removesuffix(".weight") for key in quantized}
    plain = (plain_modules(shapes, quantized) | {key.removesuffix(".weight") for key in tied}) - in_mxfp8
    for name in plain:
        parent, _, last = name.rpartition(".")
        siblings = {f"{parent}.{other}" for group in _FUSED if last in group for other in group}
        if mixed := siblings & in_mxfp8:
            raise ValueError(
                f"vLLM fuses {name} with {min(mixed)}, so both or neither must be quantized: skip both"
            )
    return sorted(plain)


def write_vllm_settings(folder: Path, config: Mapping[str, Any], excluded: list[str]) -> None:
    """ModelOpt's layout, in both of its forms."""
    producer = {"name": "modelopt"}
    older = {"quant_algo": "MXFP8", "kv_cache_quant_algo": None, "exclude_modules": excluded}
    write_json(folder / _MODELOPT_FILE, {"producer": producer, "quantization": older})
    settings = {"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": excluded, "producer": producer}
    write_json(folder / "config.json", {**config, "quantization_config": settings | {VERSION_KEY: VERSION}})
