"""The models that are measured, with random weights."""

from typing import Any

import transformers

from hmc_cli.options import V4_MINI
from hmc_hf._bench.models import config_of

SHAPES: dict[str, dict[str, Any]] = {
    # 8 of the 48 layers of Qwen3-30B-A3B.
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "max_position_embeddings": 40960,
    },
    V4_MINI: config_of(V4_MINI).to_diff_dict(),
    # Granite 3.1 1B-A400M.
    "granite": {
        "model_type": "granitemoe",
        "vocab_size": 49155,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    },
}
#: A rehearsal's models have at most these.
_SMALL = {
    **{"vocab_size": 256, "hidden_size": 128, "intermediate_size": 32, "moe_intermediate_size": 32},
    **{"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2},
    **{"num_hidden_layers": 2, "head_dim": 64, "index_topk": 8},
}


def config_for(model: str, small: bool = False, layers: int | None = None) -> Any:
    """More layers repeat the kinds that the model has."""
    shape = dict(SHAPES[model])
    if small:
        shape |= {name: min(shape[name], most) for name, most in _SMALL.items() if shape.get(name)}
    shape["num_hidden_layers"] = layers = layers or shape["num_hidden_layers"]
    shape |= {
        name: (shape[name] * layers)[:layers] for name in ("layer_types", "mlp_layer_types") if name in shape
    }
    return transformers.CONFIG_MAPPING[shape["model_type"]].from_dict(shape)


def rows_for(tokens: int) -> int:
    """A step's tokens come in rows of 2,048, if they fill them."""
    return 1 if tokens % 2048 else tokens // 2048
