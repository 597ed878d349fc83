"""The rest of the family table: hyper-connections, sparse and linear attention, by model type and class."""

from collections.abc import Mapping
from typing import Any

from hmc_patches.families.specs import (
    Indexer,
    LatentAttention,
    Layer,
    Mixer,
    Recurrent,
    Stock,
    V4Part,
    attribute,
)

_NAMES, _EPSILON = ("fn", "scale", "base"), attribute("hc_eps")
_SINKHORN = Mixer(_NAMES, {"epsilon": _EPSILON, "iterations": attribute("hc_sinkhorn_iters")})
_UNMIXED = Mixer(
    _NAMES, {"epsilon": _EPSILON, "post_scale": attribute("hc_post_magnitude"), "post_epsilon": _EPSILON}
)
_HEAD = Mixer(("hc_fn", "hc_scale", "hc_base"), {"epsilon": attribute("eps")})
_QWEN4 = {"qwen4_text": "Qwen4Text", "qwen4_exp_text": "Qwen4ExpText", "qwen4_moe_text": "Qwen4MoeText"}


def _family(prefix: str, **rows: Any) -> dict[str, Any]:
    return {prefix + suffix: row for suffix, row in rows.items()}


HYPER_CONNECTIONS: Mapping[str, Mapping[str, Mixer | Layer | Stock]] = {
    "deepseek_v4": _family(
        "DeepseekV4", HyperConnection=_SINKHORN, HyperHead=_HEAD, DecoderLayer=Layer("deepseek_v4")
    ),
    "glm5_next": _family("Glm5NextText", HyperConnection=_SINKHORN, DecoderLayer=Layer("glm5_next")),
    "hy_v4": _family("HYV4", HyperConnection=_UNMIXED, HyperHead=_HEAD, DecoderLayer=Layer("hy_v4")),
    "hy_v4_vl": _family("HYV4VL", HyperConnection=_UNMIXED, HyperHead=_HEAD, DecoderLayer=Layer("hy_v4")),
    **{
        name: _family(prefix, GatedResidual=Stock("it mixes each channel separately"))
        for name, prefix in _QWEN4.items()
    },
}

_LATENT = LatentAttention()
_OWN_VALUES = Stock("its attention's keys and values differ")
SPARSE_ATTENTION: Mapping[str, Mapping[str, Indexer | LatentAttention | V4Part | Stock]] = {
    "axk2": _family("AXK2", Attention=_LATENT, Indexer=Indexer(rotary="apply_rotary_pos_emb")),
    "deepseek_v32": _family("DeepseekV32", Attention=_LATENT, Indexer=Indexer(rotary="apply_rotary_pos_emb")),
    "deepseek_v4": _family(
        "DeepseekV4",
        Model=V4Part("model"),
        Attention=V4Part("attention"),
        Compressor=V4Part("compressor"),
        Indexer=V4Part("indexer"),
    ),
    "dots3_note_text": _family("Dots3NoteText", Attention=_LATENT, Indexer=Indexer()),
    "glm5_next": _family("Glm5NextText", Attention=_LATENT, Indexer=Indexer(keys="gated")),
    "glm_moe_dsa": _family("GlmMoeDsa", Attention=_LATENT, Indexer=Indexer()),
    "hy_v4": _family("HYV4", Attention=_LATENT, Indexer=Indexer(rotates_tail=True)),
    "hy_v4_vl": _family("HYV4VL", Attention=_LATENT, Indexer=Indexer(rotates_tail=True)),
    "kolibri1_1": _family(
        "Kolibri1_1",
        Attention=_OWN_VALUES,
        Indexer=Stock("its indexer scores FP4-rounded keys in two stages"),
    ),
    "minimax_m3_vl_text": _family(
        "MiniMaxM3VL",
        Attention=_OWN_VALUES,
        Indexer=Stock("its indexer takes block maxima for each head, with no ReLU"),
    ),
    "mistral_large4": _family("MistralLarge4Text", Attention=_LATENT, Indexer=Indexer(own_query=True)),
    **{
        name: _family(prefix, Attention=_OWN_VALUES, QSAIndexer=Indexer(keys="mean"))
        for name, prefix in _QWEN4.items()
    },
}

_QWEN, _KIMI, _MAMBA = Recurrent("qwen3_5"), Recurrent("kimi"), Recurrent("mamba2")
LINEAR_ATTENTION: Mapping[str, Mapping[str, Recurrent | Stock]] = {
    "bailing_hybrid": {"BailingHybridDeltaAttention": _KIMI},
    "glm5_next": {"Glm5NextTextLinearAttention": _KIMI},
    "granitemoehybrid": {"GraniteMoeHybridMambaLayer": _MAMBA},
    "jamba": {"JambaMambaMixer": Stock("it is Mamba-1, which has a decay for each value of its state")},
    "kimi_linear": {"KimiLinearDeltaAttention": _KIMI},
    "lara_mini": {"LaraMiniGatedDeltaNet": _QWEN},
    "minimax": {"MiniMaxLightningAttention": Stock("it is lightning attention, with a cache of its own")},
    "nemotron_h": {"NemotronHMamba2Mixer": _MAMBA},
    "qwen3_5_moe_text": {"Qwen3_5MoeGatedDeltaNet": _QWEN, "Qwen3_5GatedDeltaNet": _QWEN},
    "qwen3_next": {"Qwen3NextGatedDeltaNet": Recurrent("qwen3_next")},
    **{name: _family(prefix, GatedDeltaNet=_QWEN) for name, prefix in _QWEN4.items()},
}

#: A decoding step is one launch, but in these families some layers run module by module. The recording of the
#: step decides that, and the tests hold these tables to it.
PARTLY_LAUNCHED = {
    "glm5_next": "the layers with sparse attention, and its last collapse",
    "jamba": "its Mamba-1 layers",
    "lfm2_moe": "its convolutional layers",
    "dots3_note_text": "the layers that work on their cached keys",
    "ergo": "its experts' layers and its head",
    "minimax_m3_vl_text": "the layers with sparse attention",
}
#: And in these, the whole step does.
NOT_LAUNCHED = {
    **dict.fromkeys(
        ("beam", "deepseek_v2", "longcat_flash", "muse_spark"), "it has an operator with no stage"
    ),
    **dict.fromkeys(("inkling2_loop_text", "inkling2_text"), "it makes masks of its own"),
    **dict.fromkeys(("kolibri1_1", "mistral_large4"), "its layers share their keys"),
    **dict.fromkeys(("minimax", "unlimited_ocr"), "it has a cache of its own"),
    **dict.fromkeys(
        (
            "dbrx",
            "doge",
            "gemma4_text",
            "inkling_text",
            "jetmoe",
            "llama4_text",
            "phimoe",
            "qwen4_exp_text",
            "qwen4_moe_text",
            "zaya",
        ),
        "each layer has a stock part",
    ),
}

MIXERS: dict[str, Any] = {name: row for rows in HYPER_CONNECTIONS.values() for name, row in rows.items()}
SPARSE: dict[str, Any] = {name: row for rows in SPARSE_ATTENTION.values() for name, row in rows.items()}
RECURRENT: dict[str, Any] = {name: row for rows in LINEAR_ATTENTION.values() for name, row in rows.items()}
