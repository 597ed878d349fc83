"""Gives a tiny model's files the key names that its family publishes, where transformers saves others."""

import re

from tests.quantized_models import edit_tensors, read_json

RENAMINGS = {
    "granitemoe": [
        (r"experts\.gate_up_proj$", "input_linear.weight"),
        (r"experts\.down_proj$", "output_linear.weight"),
        (r"router\.weight$", "router.layer.weight"),
    ],
    "deepseek_v4": [
        (r"^model\.", ""),
        (r"^embed_tokens", "embed"),
        (r"^lm_head", "head"),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ],
}


def publish(folder):
    renamings = RENAMINGS.get(read_json(folder / "config.json")["model_type"], ())

    def rename(tensors):
        for key in list(tensors):
            name = key
            for pattern, replacement in renamings:
                name = re.sub(pattern, replacement, name)
            tensors[name] = tensors.pop(key)

    edit_tensors(folder / "model.safetensors", rename)
    return folder
