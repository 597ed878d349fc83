"""The operands and options of every kernel. The strings are stored in dumps, so they never change."""

from hmc_kernels._dumps.arguments import Argument, Call, Either, Form, Kind, Operand, Option, Record, Row
from hmc_kernels._keys import Keys, MainAttention, Sequences
from hmc_kernels._low_rank import LowRank
from hmc_kernels._options import Activation, Mixing, Norm, Routing, Scoring
from hmc_kernels._streams import Inputs, Outputs

_MASKED = {"logits", "sinks", "log_sums", "main_log_sums", "largest", "scores"}
_STACKS = ("gate_up", "down")
_PARTS = ("original", "compressed")


def _in(names: str, kind: Kind = "tokens", **traits: bool) -> list[Operand]:
    return [Operand(name, kind, **{"masked": name in _MASKED} | traits) for name in names.split()]


def _out(names: str, kind: Kind = "tokens", **traits: bool) -> list[Operand]:
    return _in(names, kind, output=True, **traits)


def _switches(names: str) -> list[Option]:
    return [Option(name) for name in names.split()]


def _options(kind: type, names: str) -> Record:
    return Record(kind, **{option.name: option for option in _switches(names)})


def _record(kind: type, attributes: str, *members: Argument) -> Record:
    return Record(kind, **dict(zip(attributes.split(), members, strict=True)))


def _update(stack: str, filled: bool) -> Record:
    factors = _in(f"{stack}_inward {stack}_outward", "parameter")
    narrow = Operand(f"{stack}_narrow", "other", output=filled)
    return _record(LowRank, "inward outward scale narrow", *factors, Option(f"{stack}_update_scale"), narrow)


def _experts(forward: bool) -> list[Argument]:
    return [
        *_in("x indices weights"),
        *_in("gate_up down gate_up_bias down_bias", "parameter"),
        Row(tuple, *(_update(stack, forward) for stack in _STACKS)),
        Option("mxfp8"),
    ]


def _keys(name: str) -> Record:
    offsets = Row(tuple, *_in(f"{name}_query_offsets {name}_row_offsets", "other"), optional=True)
    sequences = _record(
        Sequences, "causal count offsets", *_switches(f"{name}_causal {name}_sequences"), offsets
    )
    return Record(
        Keys,
        rows=Operand(name, "other"),
        spans=Operand(f"{name}_spans", "tokens"),
        indices=Operand(f"{name}_indices", "tokens"),
        longest=Option(f"{name}_longest"),
        sequences=sequences,
        values=Option(f"{name}_values"),
    )


def _settle_cross_entropy(call: Call) -> None:
    if "weights" in call.inputs:
        call.outputs["logits"] = call.inputs["logits"]
    if "losses" not in call.outputs:
        call.inputs["log_sums"] = call.outputs.pop("log_sums")


_ROUTING = _options(
    Routing,
    "top_k score normalize scale epsilon min_sum groups top_groups group_top group_fill select_on_logits "
    "round_scores",
)
_ACTIVATION = _options(Activation, "function alpha up_offset limit limit_after gate_cap up_cap interleaved")
_MIXING = _options(
    Mixing, "iterations epsilon norm_epsilon clamp_min clamp_max post_scale post_epsilon round_before_gain"
)
_NORM = _options(Norm, "epsilon weight_offset round_before_weight")
_MHC_INPUTS, _MHC_OUTPUTS = (
    "x y last_pre last_post last_comb phi alpha bias gain",
    "x_out pre post comb out cache",
)
_STREAMS = _record(
    Inputs, _MHC_INPUTS, *_in("x y last_pre last_post last_comb"), *_in("phi alpha bias gain", "parameter")
)
_MAIN = _record(
    MainAttention,
    "q keys log_sums scale keys_per_entry",
    *(*_in("main_q"), *_in("main_keys", "other"), *_in("main_log_sums")),
    *_switches("main_scale keys_per_entry"),
)
_ATTENTION = (*_in("q"), *_in("k v", "other"), *_in("mask"), *_switches("causal scale"))
_LINEAR = (*_in("x"), *_in("weight bias", "parameter"))
_LINEAR_GRADIENTS = (*_out("grad_x"), *_out("grad_weight", "reduction"))
_ENDS = Operand("ends", "other")

_FORMS = (
    Form(
        "route",
        *(*_in("logits"), *_in("bias vision_bias", "parameter", masked=True), *_in("vision_mask")),
        *(*_in("hash_table", "parameter"), *_in("token_ids"), Option("dtype"), _ROUTING),
        returns=_out("weights indices"),
    ),
    Form("route_backward", *_in("grad_weights logits indices"), _ROUTING, returns=_out("grad_logits")),
    Form("moe_ffn", *_experts(True), *_out("projected", "other"), _ACTIVATION, returns=_out("y")),
    Form(
        "moe_ffn_backward",
        *(*_in("grad_y"), *_in("projected", "other"), *_experts(False), _ACTIVATION),
        Row(
            list,
            *(*_out("grad_x"), Argument(), *_out("grad_weights")),
            *_out("grad_gate_up grad_down grad_gate_up_bias grad_down_bias", "reduction"),
            *_out("grad_gate_up_inward grad_gate_up_outward grad_down_inward grad_down_outward", "reduction"),
        ),
    ),
    Form(
        "mhc",
        *_in("x"),
        _STREAMS,
        _MIXING,
        _record(Outputs, _MHC_OUTPUTS, *_out("x_out pre post comb out cache")),
    ),
    Form(
        "mhc_backward",
        *(*(Operand(name, "tokens", shared=True) for name in ("mixed", "cache")), _STREAMS, _MIXING),
        _record(Outputs, _MHC_OUTPUTS, *_in("grad_x_out grad_pre grad_post grad_comb grad_out"), Argument()),
        _record(
            Inputs,
            _MHC_INPUTS,
            *_out("grad_x grad_y grad_last_pre grad_last_post grad_last_comb"),
            *_out("grad_phi grad_alpha grad_bias grad_gain", "reduction"),
        ),
    ),
    Form(
        "indexer",
        *(*_in("q"), _keys("keys"), *_in("weights")),
        keywords={operand.name: operand for operand in _out("picks scores largest mass")},
    ),
    Form(
        "indexer_kl",
        *(*_in("q"), _keys("keys"), *_in("weights"), Either(Operand("target", "tokens"), _MAIN)),
        *(*_in("largest mass"), *_out("grad_q"), *_out("grad_keys", "reduction"), *_out("grad_weights")),
        *(*_out("loss", "reduction"), *_out("shares")),
    ),
    Form(
        "mla",
        *_in("q"),
        *map(_keys, _PARTS),
        *_in("sinks", "parameter"),
        Option("scale"),
        *_out("out log_sums"),
    ),
    Form(
        "mla_backward",
        *(*_in("q out grad_out"), *_out("grad_q"), *_in("log_sums"), Row(tuple, *map(_keys, _PARTS))),
        *(*_in("sinks", "parameter"), Option("scale")),
        Row(list, *_out("grad_original grad_compressed", "reduction")),
        Row(list, *_out("original_shares compressed_shares")),
        *_out("grad_sinks", "reduction"),
    ),
    Form(
        "quantize",
        *(*_in("x"), _ENDS, Option("ceil")),
        *(*_out("by_row"), *_out("by_column", "other", grouped=True)),
    ),
    Form("dequantize", *_in("packed", "other", grouped=True), _ENDS, *_out("out", "other")),
    Form("packed_linear", *_LINEAR, returns=_out("y")),
    Form(
        "mxfp8_matmul",
        *_in("left"),
        *_in("right", "parameter"),
        _ENDS,
        *_in("bias", "parameter"),
        *_out("out"),
    ),
    Form("mxfp8_outer", *_in("left right", "other", grouped=True), _ENDS, *_out("out", "reduction")),
    Form("mxfp8_linear", *_LINEAR, *_out("x_by_column", "other"), *_out("y")),
    Form(
        "mxfp8_linear_backward",
        *(*_in("grad_y"), *_in("x_by_column", "other"), *_in("weight", "parameter"), *_LINEAR_GRADIENTS),
    ),
    Form("linear", *_LINEAR, returns=_out("y")),
    Form("linear_backward", *_in("grad_y x"), *_in("weight", "parameter"), *_LINEAR_GRADIENTS),
    Form("rms_norm", *_in("x"), *_in("weight", "parameter"), _NORM, returns=_out("y")),
    Form(
        "rms_norm_backward",
        *(*_in("grad_y x"), *_in("weight", "parameter"), _NORM),
        returns=_LINEAR_GRADIENTS,
    ),
    Form("rotary", *_in("q k cos sin"), Option("transposed"), *_out("q_out k_out")),
    Form("pair_rotary", *_in("x grad cos sin"), *_switches("inverse epsilon"), *_out("out")),
    Form("attention", *_ATTENTION, *_out("out log_sums")),
    Form(
        "attention_backward",
        *(*_ATTENTION, *_in("out log_sums grad_out"), *_out("grad_q"), *_out("grad_k grad_v", "reduction")),
    ),
    Form(
        "cross_entropy",
        *(*_in("logits labels"), *_out("log_sums losses"), *_in("weights")),
        _options(Scoring, "scale cap ignore_index label_smoothing vocabulary"),
        settle=_settle_cross_entropy,
    ),
)
FORMS = {form.function: form for form in _FORMS}
KERNELS = tuple(dict.fromkeys(form.kernel for form in _FORMS))
#: "recompute" is a forward pass that gradient checkpointing runs again.
DIRECTIONS = ("forward", "recompute", "backward")


def form_of(kernel: str, direction: str) -> Form:
    """A kernel without a backward function of its own serves both passes."""
    return FORMS.get(f"{kernel}_{direction}") or FORMS[kernel]
