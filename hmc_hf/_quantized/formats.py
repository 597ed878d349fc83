"""What a checkpoint's config says about its format. What cannot be run exactly is refused here."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from hmc_hf._errors import reading_file
from hmc_hf._quantized.files import INDEX, MAX_TABLE_BYTES, CheckpointError, Source
from hmc_hf._quantized.layouts import LAYOUTS, Scheme
from hmc_hf._quantized.matrices import IN_ORDER, UNSETTLED
from hmc_kernels._core.quantized import BLOCK, ROWWISE

VERSION_KEY, VERSION = "hmc_hf_format_version", 1
#: transformers only warns of scales that it cannot place, but it raises on an unknown `scale_fmt`, and quotes
#: it.
OURS_ONLY = "ue8m0 (open this checkpoint with hmc_hf.from_pretrained)"
MODELOPT_FILE, _MODELSLIM_FILE = "hf_quant_config.json", "quant_model_description.json"
_MODELSLIM_WEIGHTS = ("quant_model_weights.safetensors", "quant_model_weight.safetensors")
_CONFIG = "quantization_config in config.json"
_LARGEST_BLOCK = 1 << 12  # along one axis. Dequantizing pads a weight to whole blocks.
_KNOWN = (
    "It reads integers, FP8, MXFP8, MXFP4 and NVFP4 from compressed-tensors, ModelOpt, AWQ, GPTQ and "
    "msmodelslim, and DeepSeek's and GPT-OSS's formats"
)
_ONLINE = "That is a step that must run with the model, such as a rotation: use a copy without it"
Settings = dict[str, Any]

_BY_ROW, _BY_TENSOR = (1, 0), (0, 0)
_MXFP8, _MXFP4 = Scheme("mxfp8", 8, ROWWISE), Scheme("mxfp4", 4, ROWWISE)
_NVFP4 = Scheme("modelopt nvfp4", 4, (1, 16))
_MODELOPT = {
    "MXFP8": _MXFP8,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "FP8": Scheme("fp8", 8, _BY_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", 8, _BY_ROW),
    "FP8_PB_WO": Scheme("fp8", 8, (128, 128)),
}
_MODELSLIM = {
    "W8A8_MXFP8": _MXFP8,
    "W4A8_MXFP": _MXFP4,
    "W4A4_MXFP4": _MXFP4,
    "W8A8": Scheme("W8A8", 8, _BY_ROW),
    "W8A8_MIX": Scheme("W8A8_DYNAMIC", 8, _BY_ROW),
    "W8A8_DYNAMIC": Scheme("W8A8_DYNAMIC", 8, _BY_ROW),
    "W4A8_DYNAMIC": Scheme("W4A8_DYNAMIC", 4, _BY_ROW),
    "WFP8AFP8_DYNAMIC": Scheme("WFP8AFP8_DYNAMIC", 8, _BY_ROW),
}
_CACHE_LABELS = ("C8", "FAQuant")


class Format(NamedTuple):
    """It travels as JSON, and a pickled model holds the first four fields or more.

    Attributes:
        name: Of its writer or its format, for messages.
        block: No longer read.
        config: The checkpoint's own `quantization_config`, if a model is saved under it again.
        weights: The name of the weights' file, where it is not the usual one.
        skipped: Tensors that the config says are for quantizing the cache.
    """

    name: str
    block: tuple[int, int] = ROWWISE
    config: Settings | None = None
    weights: str | None = None
    schemes: Sequence[Scheme] = ()
    skipped: Sequence[str] = ()


def _refuse(where: str, key: str, value: object, way_out: str = _KNOWN) -> CheckpointError:
    return CheckpointError(f"{where} has {key}={value!r:.80}, which hmc_hf cannot load. {way_out}.")


def _expect(where: str, settings: object, way_out: str = _KNOWN, **allowed: Sequence[object]) -> None:
    for key, values in allowed.items():
        value = settings.get(key) if isinstance(settings, dict) else None
        if value not in values:
            raise _refuse(where, key, value, way_out)


def _block(where: str, key: str, block: Any, unit: int = BLOCK) -> tuple[int, int]:
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not (is_pair and all(type(n) is int and 0 < n <= _LARGEST_BLOCK for n in block)) or block[1] % unit:
        raise _refuse(where, key, block, f"A block is a multiple of {unit} wide, up to {_LARGEST_BLOCK}")
    return block[0], block[1]


def _group(where: str, size: Any, unit: int = 16) -> tuple[int, int]:
    if size != -1 and not (type(size) is int and 0 < size <= _LARGEST_BLOCK and size % unit == 0):
        raise _refuse(
            where, "group_size", size, f"A group is a row, or a multiple of {unit} up to {_LARGEST_BLOCK}"
        )
    return 1, max(size, 0)


def _transformers_mxfp8(settings: Settings) -> Format:
    _expect(
        _CONFIG, settings, scale_fmt=(None, "ue8m0", OURS_ONLY), weight_block_size=(None, [*ROWWISE], ROWWISE)
    )
    return Format("mxfp8", schemes=[_MXFP8])


def _deepseek(settings: Settings) -> Format:
    _expect(_CONFIG, settings, scale_fmt=(None, "float", "ue8m0"), expert_dtype=(None, "fp8", "fp4", "nvfp4"))
    _expect(_CONFIG, settings, moe_quant_algo=(None, "NVFP4"))
    fp8 = Scheme("block fp8", 8, _block(_CONFIG, "weight_block_size", settings.get("weight_block_size")))
    if settings.get("moe_quant_algo"):  # its draft layers keep DeepSeek's FP4
        return Format("fp8 and nvfp4", schemes=[fp8, _NVFP4, _MXFP4])
    return Format("fp8", config=settings, schemes=[fp8, _MXFP4])


def _gpt_oss(settings: Settings) -> Format:
    return Format("mxfp4", config=settings, schemes=[Scheme("gpt-oss", 4, ROWWISE), _MXFP4, _MXFP8])


def _modelopt(settings: Settings, where: str = _CONFIG) -> Format:
    settings = settings.get("quantization", settings)
    _expect(where, settings, quant_algo=(*_MODELOPT, "MIXED_PRECISION"))
    _expect(where, settings, _ONLINE, pre_quant_scale=(None, False))
    layers = settings["quantized_layers"] if settings["quant_algo"] == "MIXED_PRECISION" else {"": settings}
    named: dict[Scheme, list[str]] = defaultdict(list)
    for name, own in layers.items():
        _expect(f"{name} in {where}" if name else where, own, quant_algo=tuple(_MODELOPT))
        if (scheme := _MODELOPT[own["quant_algo"]]) is _NVFP4:
            _expect(where, own, group_size=(None, 16))
        named[scheme] += [name] if name else []
    return Format("ModelOpt", schemes=[scheme._replace(targets=names) for scheme, names in named.items()])


def _compressed_scheme(group: Settings, format: object) -> Scheme:
    weights, format = group["weights"], group.get("format") or format
    _expect(_CONFIG, weights, type=("int", "float"), num_bits=range(2, 9), dynamic=(None, False))
    _expect(_CONFIG, weights, IN_ORDER, actorder=(None, False, "weight", "static"))
    is_integer, bits = weights["type"] == "int", weights["num_bits"]
    if is_integer:
        layouts = {"pack-quantized": "pack-quantized"}
        layouts |= dict.fromkeys(("int-quantized", "naive-quantized"), "int-quantized")
    elif bits == 8:
        layouts = {"mxfp8-quantized": "mxfp8"} | dict.fromkeys(("float-quantized", "naive-quantized"), "fp8")
    else:
        layouts = {name: name for name in ("nvfp4-pack-quantized", "mxfp4-pack-quantized") if bits == 4}
    _expect(
        _CONFIG,
        {"format": format},
        f"Its weights are {weights['type']}s of {bits} bits",
        format=tuple(layouts),
    )
    layout, unit = layouts[str(format)], 16 if is_integer else BLOCK
    if not is_integer:
        _expect(_CONFIG, weights, symmetric=(None, True))
    if layout.startswith(("mx", "nv")):
        _expect(_CONFIG, weights, group_size=(size := 16 if layout.startswith("nv") else BLOCK,))
        block = 1, size
    else:
        _expect(_CONFIG, weights, strategy=("tensor", "channel", "group", "block"))
        block = _BY_TENSOR if weights["strategy"] == "tensor" else _BY_ROW
        if weights["strategy"] == "group":
            block = _group(_CONFIG, weights.get("group_size"), unit)
        elif weights["strategy"] == "block":
            block = _block(_CONFIG, "block_structure", weights.get("block_structure"), unit)
    # Class names are in CamelCase, and tell nothing that the headers do not.
    targets = [str(name) for name in group.get("targets") or ()]
    targets = [] if any(name.isidentifier() and name[0].isupper() for name in targets) else targets
    stored_bits = 8 if layout == "int-quantized" else bits
    return Scheme(layout, stored_bits, block, weights.get("symmetric") is False, targets)


def _compressed_tensors(settings: Settings) -> Format:
    _expect(_CONFIG, settings, quantization_status=("compressed", "frozen", None))
    _expect(_CONFIG, settings, _ONLINE, transform_config=(None, {}))
    _expect(f"sparsity_config in {_CONFIG}", settings.get("sparsity_config"), format=(None, "dense"))
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    if not groups:
        raise _refuse(
            _CONFIG, "config_groups", settings.get("config_groups"), "None of them quantizes weights"
        )
    return Format(
        "compressed-tensors", schemes=[_compressed_scheme(one, settings.get("format")) for one in groups]
    )


def _integer_schemes(layout: str, settings: Settings, overrides: dict[str, Settings]) -> list[Scheme]:
    schemes = []
    for target, changes in (*overrides.items(), ("", {})):
        own = settings | changes
        if own.get("bits", 4) in (16, 32) and target:
            continue
        _expect(_CONFIG, own, bits=(4,) if layout == "awq" else (2, 3, 4, 8))
        block = _group(_CONFIG, own.get("group_size", 128))
        if block[1] and not own.get("static_groups", own.get("meta", {}).get("static_groups")):
            _expect(_CONFIG, own, IN_ORDER, desc_act=(None, False))
        schemes.append(Scheme(layout, own["bits"], block, True, [target] if target else []))
    return schemes


def _gptq(settings: Settings) -> Format:
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    _expect(_CONFIG, settings, _KNOWN, **{key: (None, "gptq", "gptq_v2")})
    _expect(_CONFIG, settings, pack_dtype=(None, "int32"), is_marlin_format=(None, False))
    _expect(_CONFIG, settings, _ONLINE, rotation=(None,), adapter=(None,))
    dynamic = (settings.get("dynamic") or {}).items()
    overrides = {f"re:{name.removeprefix('+:')}": own for name, own in dynamic if not name.startswith("-:")}
    return Format("GPTQ", schemes=_integer_schemes(settings.get(key) or "gptq", settings, overrides))


def _awq(settings: Settings) -> Format:
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    _expect(_CONFIG, settings | {"version": version}, version=("gemm",), zero_point=(None, True))
    return Format("AWQ", schemes=_integer_schemes("awq", settings, {}))


def _auto_round(settings: Settings) -> Format:
    layouts = {"auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "awq"}
    _expect(_CONFIG, settings, packing_format=tuple(layouts), data_type=(None, "int"))
    layout = layouts[settings["packing_format"]]
    return Format("AutoRound", schemes=_integer_schemes(layout, settings, settings.get("extra_config") or {}))


_METHODS: dict[str, Callable[[Settings], Format]] = {
    "mxfp8": _transformers_mxfp8,
    "fp8": _deepseek,
    "mxfp4": _gpt_oss,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
}


def _from_config(settings: Settings) -> Format:
    version = settings.get(VERSION_KEY, VERSION)
    if version not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{_CONFIG} has {VERSION_KEY}={version!r}, and this hmc_hf reads up to {VERSION}: upgrade it"
        )
    if "quant_method" not in settings and settings.keys() & {"quant_algo", "quantization"}:
        return _modelopt(settings)
    _expect(_CONFIG, settings, quant_method=tuple(_METHODS), activation_scheme=(None, "dynamic"))
    format = _METHODS[settings["quant_method"]](settings)
    for pattern in (
        target[3:] for scheme in format.schemes for target in scheme.targets if target[:3] == "re:"
    ):
        re.compile(pattern)
    return format


def _modelslim(source: Source, description: Settings) -> Format:
    _expect(f"metadata in {_MODELSLIM_FILE}", description.get("metadata"), _ONLINE, quarot=(None,))
    settings = ("version", "group_size", "metadata", "optional", "is_rot_used")
    named, skipped = defaultdict(list), []
    for key, label in description.items():
        if key in settings or key.endswith(("quant_type", "cache_type")):
            continue
        if "FLATQUANT" in str(label) or key.endswith("div.mul_scale"):
            raise _refuse(_MODELSLIM_FILE, key, label, _ONLINE)
        if label == "FLOAT":
            continue
        if label in _CACHE_LABELS:
            skipped.append(key)
        elif not isinstance(label, str) or label not in _MODELSLIM:
            raise _refuse(_MODELSLIM_FILE, key, label)
        elif key.endswith(".weight"):
            named[_MODELSLIM[label]].append(key.removesuffix(".weight"))
        else:
            named.setdefault(_MODELSLIM[label], [])
    schemes = [scheme._replace(targets=names) for scheme, names in named.items()]
    if size := description.get("group_size"):  # which some of its integers may use
        integers = (scheme for scheme in schemes if LAYOUTS[scheme.layout].element == "integer")
        schemes += [scheme._replace(block=_group(_MODELSLIM_FILE, size)) for scheme in list(integers)]
    names = (name + end for name in _MODELSLIM_WEIGHTS for end in ("", INDEX))
    weights = next((name for name in names if source.find(name)), None)
    return Format("msmodelslim", weights=weights, schemes=schemes, skipped=skipped)


def weight_files(source: Source, config: PreTrainedConfig, format: Format | None) -> list[str]:
    return source.shards(format.weights) if format and format.weights else source.weights(config)


def _check_heads(source: Source, config: PreTrainedConfig, format: Format) -> None:
    """Before hundreds of gigabytes are fetched. Of a folder, the headers tell."""
    is_mimo = config.model_type == "mimo_v2_flash" and format.name == "fp8"
    if is_mimo and config.head_dim % format.schemes[0].block[0] and not Path(source.name).is_dir():
        raise CheckpointError(
            f"the heads of {source.name} do not fill its blocks of scales. If those restart at each head, "
            f"{UNSETTLED}. Otherwise download it, and name its folder."
        )


def needs_us(settings: object) -> bool:
    """Whether we wrote this `quantization_config`, but for MXFP8 that transformers opens by itself."""
    return isinstance(settings, dict) and VERSION_KEY in settings and settings.get("scale_fmt") != "ue8m0"


def is_known(settings: Settings) -> bool:
    return settings.get("quant_method") in tuple(_METHODS)


def detect(source: Source, config: PreTrainedConfig) -> Format | None:
    """None for a checkpoint that claims no quantization."""
    text = config.get_text_config(decoder=True)
    if settings := getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None):
        settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
        if not isinstance(settings, dict):
            raise CheckpointError(f"{_CONFIG} must be an object, not {settings!r}")
        with reading_file(f"quantization_config in the config.json of {source.name}", "is malformed"):
            format = _from_config(settings)
        _check_heads(source, config, format)
        return format
    if (older := source.read_json(MODELOPT_FILE)) is not None:
        with reading_file(f"the {MODELOPT_FILE} of {source.name}", "is malformed"):
            return _modelopt({"quantization": older.get("quantization")}, MODELOPT_FILE)
    if (description := source.read_json(_MODELSLIM_FILE, MAX_TABLE_BYTES)) is not None:
        return _modelslim(source, description)
    return None
