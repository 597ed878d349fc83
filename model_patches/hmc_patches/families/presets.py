"""The gates and activations that families share. `moe.py` says who uses which."""

from collections.abc import Callable
from typing import Any

from torch import nn

from hmc_patches.families.specs import Experts, Gate, attribute

SCORES = {"SqrtSoftplusActivation": "sqrtsoftplus", "Sigmoid": "sigmoid", "Softmax": "softmax"}
FUNCTIONS = {
    "SiLUActivation": "silu",
    "SiLU": "silu",
    "silu": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLUSquaredActivation": "relu2",
}


def _named(name: str, known: dict[str, str]) -> Callable[[nn.Module], str]:
    """Reads which function an attribute holds. An unknown one keeps its name, for the error to show."""

    def read(module: nn.Module) -> str:
        function = getattr(module, name)
        found = type(function).__name__ if isinstance(function, nn.Module) else function.__name__
        return known.get(found, found)

    return read


def _groups(active: Callable[[Any], bool] = lambda gate: gate.num_group is not None) -> dict[str, Any]:
    return {
        "groups": lambda gate: gate.num_group if active(gate) else 1,
        "top_groups": lambda gate: gate.topk_group if active(gate) else 1,
    }


IF_CONFIGURED = attribute("norm_topk_prob")
SCALE = attribute("routed_scaling_factor")
BIAS = "e_score_correction_bias"

SOFTMAX = Gate({"score": "softmax", "epsilon": 0.0})
SOFTMAX_CONFIGURED = SOFTMAX.replace(normalize=IF_CONFIGURED)
MIXTRAL = SOFTMAX.replace(weights_dtype="float32")
#: The softmax of the largest logits is the normalised softmax of all of them.
TOP_LOGITS = SOFTMAX.replace(select_on_logits=True)
GRANITE = TOP_LOGITS.replace(float_logits=True, weights_dtype="input")
COHERE = TOP_LOGITS.replace(
    score=attribute("expert_selection_fn"),
    normalize=lambda gate: gate.expert_selection_fn == "softmax" or gate.norm_topk_prob,
    weights_dtype="input",
)
DEEPSEEK_V2 = SOFTMAX.replace(
    normalize=False,
    scale=SCALE,
    **_groups(lambda gate: gate.topk_method == "group_limited_greedy"),
    group_top=1,
    group_fill=0.0,
    project_in="float32",
    weights_dtype="float32",
)
MISTRAL = Gate({"score": "softmax", "scale": SCALE, **_groups(), "group_fill": 0.0, "round_scores": True})
ERNIE = SOFTMAX.replace(
    min_sum=attribute("norm_min"),
    bias="moe_statics",
    project_in="float32",
    autocast=False,
    weights_dtype="input",
)
LONGCAT = SOFTMAX.replace(
    normalize=False,
    scale=SCALE,
    bias=BIAS,
    round_scores=True,
    project_in="float32",
    weight=("classifier", "weight"),
    has_zero_experts=True,
)

SIGMOID = Gate({"score": "sigmoid", "scale": SCALE, "round_scores": True}, project_in="float32", bias=BIAS)
DEEPSEEK_V3 = SIGMOID.replace(normalize=IF_CONFIGURED, **_groups())
INKLING = SIGMOID.replace(score=_named("score_fn", SCORES))
DEEPSEEK_V4 = INKLING.replace(project_in="input")
DEEPSEEK_V4_HASH = DEEPSEEK_V4.replace(bias=None, argument="input_ids", hash_table="tid2eid")
UNSCALED = SIGMOID.replace(scale=1.0, epsilon=0.0)
MINIMAX = UNSCALED.replace(round_scores=False, project_in="weight", weights_dtype="float32")
KOLIBRI = UNSCALED.replace(normalize=IF_CONFIGURED, select_on_logits=True)
FLINT = UNSCALED.replace(normalize=IF_CONFIGURED, bias=None, autocast=False)
LAGUNA = UNSCALED.replace(
    project_in="input", float_logits=True, cap="router_logit_softcapping", weights_dtype="input"
)
AFMOE = SIGMOID.replace(
    scale=attribute("route_scale"),
    project_in="input",
    child="gate",
    float_logits=True,
    bias=None,
    argument="expert_bias",
)
ERGO = SIGMOID.replace(project_in="input", child="linear", weights_dtype="float32")
HY_V3 = SIGMOID.replace(scale=attribute("router_scaling_factor"), bias=None, argument=BIAS)
LFM2 = SIGMOID.replace(
    normalize=IF_CONFIGURED,
    epsilon=1e-6,
    project_in="input",
    bias=None,
    argument="expert_bias",
    bias_if="use_expert_bias",
)
MUSE = SIGMOID.replace(epsilon=attribute("norm_topk_prob_eps"), multiplier="output_multiplier")

_ACT_FN = {"function": _named("act_fn", FUNCTIONS)}
PLAIN = Experts(_ACT_FN)
LIMITED = Experts({**_ACT_FN, "limit": attribute("limit")})
LIMITED_AFTER = Experts({**LIMITED.activation, "limit_after": True})
LIMITED_SILU = Experts({"limit": attribute("swiglu_limit")})
GPT_OSS = Experts({"limit": attribute("limit"), "alpha": attribute("alpha"), "up_offset": 1.0})
MINIMAX_M3 = Experts({**LIMITED_SILU.activation, "alpha": attribute("swiglu_alpha"), "up_offset": 1.0})
CAPPED = Experts(
    {
        "gate_cap": lambda experts: experts.act_fn.gate_softcap.softcap,
        "up_cap": lambda experts: experts.act_fn.up_softcap.softcap,
    }
)
