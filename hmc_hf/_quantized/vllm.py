"""What vLLM 0.36 needs of a quantized checkpoint. `scripts/vllm_check.py` holds this against its loaders."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from hmc_hf._quantized.compressed import Form, ignored_modules
from hmc_hf._quantized.files import write_json
from hmc_hf._quantized.formats import MODELOPT_FILE, VERSION, VERSION_KEY
from hmc_kernels._core.quantized import BLOCK

#: It multiplies by each of these sets as one matrix.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
#: For a family: the keys that it reads only unquantized, with their modules. On sm_90 it takes `wo_a` with
#: scales for 128 by 128 too, which we do not write.
_PLAIN = {"deepseek_v4": {r"\.wo_a\.": "o_a_proj", r"^head\.": "lm_head"}}


def _tied(model: PreTrainedModel) -> set[str]:
    """The last names of an embedding and a head that share their weight. It reads no packed embedding."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    ends = [name for name, module in model.named_modules() if module is head or module is embedding]
    is_tied = any(f"{name}.weight" in model.all_tied_weights_keys for name in ends)
    return {name.rpartition(".")[2] for name in ends if is_tied}


def skipped(model: PreTrainedModel) -> list[str]:
    """What a copy for vLLM leaves unquantized."""
    return sorted({*_PLAIN.get(model.config.model_type, {}).values(), *_tied(model)})


def check(model: PreTrainedModel, forms: Mapping[str, Form], plain: Mapping[str, tuple[int, ...]]) -> None:
    """Refuses what it could not load, given the quantized matrices and the other tensors, by their keys."""
    family = model.config.model_type
    patterns = [*_PLAIN.get(family, ()), *(rf"(^|\.){name}\.weight$" for name in _tied(model))]
    for key, form in forms.items():
        if family == "gpt_oss" and (".experts." in key or form.layout != "mxfp8-quantized"):
            raise ValueError(
                "vLLM loads GPT-OSS's experts only in their published MXFP4 or unquantized: give it the "
                "published checkpoint, or bfloat16 from hmc-hf merge"
            )
        if not key.startswith("mtp.") and any(re.search(pattern, key) for pattern in patterns):
            raise ValueError(f"vLLM cannot load {key} quantized: skip {' and '.join(skipped(model))}")
        if form.layout == "mxfp8-quantized" and form.inputs % BLOCK:
            raise ValueError(f"vLLM needs whole blocks along the inputs, which {key} lacks: skip its module")
        parent, _, last = key.removesuffix(".weight").rpartition(".")
        for other in (f"{parent}.{name}.weight" for group in _FUSED if last in group for name in group):
            if other in plain or forms.get(other, form).group() != form.group():
                raise ValueError(
                    f"vLLM fuses {other.removesuffix('.weight')} with {parent}.{last}, so both or neither "
                    "must be quantized, and alike: skip both"
                )


def write_modelopt_settings(
    folder: Path, config: Mapping[str, Any], plain: Mapping[str, tuple[int, ...]]
) -> None:
    """For MXFP8, in both of ModelOpt's forms. The tensors are those of compressed-tensors."""
    producer, excluded = {"name": "modelopt"}, ignored_modules(plain)
    older = {"quant_algo": "MXFP8", "kv_cache_quant_algo": None, "exclude_modules": excluded}
    write_json(folder / MODELOPT_FILE, {"producer": producer, "quantization": older})
    settings = {"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": excluded, "producer": producer}
    write_json(folder / "config.json", {**config, "quantization_config": settings | {VERSION_KEY: VERSION}})
