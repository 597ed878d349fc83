"""The operands that each stage of a megakernel reads and writes, and the token rows of a task."""

#: Tokens for each task. The first two are kTokensPerTask and kMhcTokens in csrc/ops.
TILES = {"route": 32, "mhc": 16, "moe_ffn": 128, "indexer": 128, "indexer_kl": 128, "mla": 128}

_SCORES = dict.fromkeys(("softplus", "sigmoid", "softmax"), "logits")
_FIRST = "gate_up gate_up_bias gate_up_inward gate_up_outward gate_up_narrow"
_FACTORS = "gate_up_inward gate_up_outward down_inward down_outward"
_MIX_GRADIENTS = "grad_pre grad_post grad_comb grad_last_pre"
_FACTOR_GRADIENTS = "grad_gate_up_inward grad_gate_up_outward grad_down_inward grad_down_outward"

#: A call runs a stage if it has one of the operands before the bar. A stage with none keeps all its values in
#: the kernel's private workspace.
_STAGES = {
    "route": {
        **_SCORES,
        "sqrt": "",
        "add_bias": "bias vision_bias vision_mask",
        "hash": "hash_table token_ids | indices",
        **dict.fromkeys(("topk", "gather", "cast_index"), "indices"),
        **dict.fromkeys(("reduce_sum", "add_epsilon", "div"), ""),
        "mul_scale": "weights",
    },
    "route_backward": {
        **_SCORES,
        "normalize_grad": "grad_weights indices",
        "scatter": "indices",
        "score_grad": "logits grad_logits",
    },
    "moe_ffn": {
        "dispatch": "x indices",
        "turn_factors": _FACTORS,
        "shrink1": "gate_up_inward gate_up_narrow | x",
        "gmm1": f"x {_FIRST} projected",
        "swiglu": "projected",
        "shrink2": "down_inward down_narrow",
        "gmm2": "down down_bias down_outward down_narrow",
        "keep": "projected",
        "combine": "indices weights y",
    },
    "moe_ffn_backward": {
        "dispatch_grad": "grad_y indices",
        "turn_factors": _FACTORS,
        "restore": "projected",
        "shrink2": "down_outward | grad_y",
        "act_grad": "grad_y weights projected down down_bias down_inward grad_weights",
        "swiglu_grad": "projected",
        "shrink1": "gate_up_outward",
        "gate_grad": "gate_up gate_up_inward",
        "w1_grad": "grad_gate_up | x",
        "w2_grad": "grad_down | grad_y weights projected",
        "factor_grad": f"{_FACTOR_GRADIENTS} | x grad_y gate_up_narrow down_narrow",
        "bias_grad": "grad_gate_up_bias grad_down_bias | grad_y weights",
        "combine_grad": "grad_x | indices",
    },
    "mhc": {
        "post": "y last_post last_comb x_out | x",
        "phi_rms": "phi cache | x x_out",
        "mapping": "cache alpha bias pre post",
        "sinkhorn": "comb",
        "pre": "pre last_pre | x x_out out",
        "rms_norm": "gain | out",
    },
    "mhc_backward": {
        "pack": "phi",
        "output_init": "grad_phi grad_alpha grad_bias grad_gain",
        "rms_norm_grad": "gain grad_gain | grad_out mixed cache alpha bias last_pre",
        "pre_and_mapping": f"alpha bias | mixed cache last_pre grad_out {_MIX_GRADIENTS}",
        "phi_rms": "phi grad_phi grad_alpha grad_bias | mixed cache",
        "streams_and_post": "grad_x grad_x_out x y last_post last_comb grad_y grad_last_post grad_last_comb"
        " | mixed cache",
        "reduce": "grad_alpha grad_bias grad_gain | cache",
    },
}


class Stage:
    def __init__(self, description: str) -> None:
        self.signs = set(description.partition("|")[0].split())
        self.operands = set(description.replace("|", " ").split())


STAGES = {
    function: {name: Stage(description) for name, description in stages.items()}
    for function, stages in _STAGES.items()
}
