"""How far a call's outputs are from the reference's, on the same inputs."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmc_kernels import _reference
from hmc_kernels._dumps.arguments import Call, Value
from hmc_kernels._dumps.values import is_bad, pieces
from hmc_kernels._packed import Packed

#: The relative L2 error that rounding explains, by the narrowest dtype of a call.
_TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-3, torch.float64: 1e-9}
#: Where a product is rounded to MXFP8, a difference in its last bit can move it by a whole code.
_MXFP8_TOLERANCE = 5e-2
#: A norm hides one wrong row among thousands. So no value may be off by this many tolerances of the largest.
_ONE_VALUE = 4
#: What a logit must move by to pass the rounding of a float32 score and its bias.
_LEAST_NUDGE = 1e-4


class Error(NamedTuple):
    text: str
    wrong: bool


def tolerance_of(call: Call) -> float:
    if call.form.kernel in ("quantize", "dequantize"):
        return 0.0
    if call.options.get("mxfp8"):
        return _MXFP8_TOLERANCE
    values = (*call.inputs.values(), *call.outputs.values())
    return max(_TOLERANCE.get(value.dtype, 0.0) for value in values if isinstance(value, Tensor))


def _measure(call: Call, name: str, got: Value, want: Value) -> Error:
    """A NaN or an Inf is right only where the reference has one."""
    squares, size, largest, reach, misplaced = 0.0, 0.0, 0.0, 0.0, 0
    for one, other in zip(pieces(call, name, got), pieces(call, name, want), strict=True):
        finite = one.isfinite() & other.isfinite()
        misplaced += int(
            (~(finite | (one == other) | is_bad(call, name, one) & is_bad(call, name, other))).sum()
        )
        one, other = (side.double().masked_fill(~finite, 0) for side in (one, other))
        difference = (one - other).abs()
        squares, size = squares + float(difference.square().sum()), size + float(other.square().sum())
        if difference.numel():
            largest, reach = max(largest, float(difference.max())), max(reach, float(other.abs().max()))
    relative = math.sqrt(squares / size) if size else math.inf if squares else 0
    text = f"{relative:.1e} (up to {largest:.1e} in values up to {reach:.1e})" if largest else "0"
    if misplaced:
        text = f"{misplaced:,} non-finite on one side, else {text}"
    allowed = tolerance_of(call)
    return Error(text, bool(misplaced) or relative > allowed or largest > _ONE_VALUE * allowed * reach)


def _choices(differ: Tensor, near: Tensor) -> Error:
    wrong, ties = (differ & ~near).nonzero()[:, 0], int((differ & near).sum())
    texts = [f"{len(wrong):,} of {len(differ):,} rows, first {int(wrong[0])}"] if len(wrong) else []
    return Error(", ".join(texts + [f"{ties:,} near ties"] * bool(ties)) or "0", bool(len(wrong)))


def _route_errors(got: Any, want: Call) -> dict[str, Error]:
    """Experts count in any order. A near tie is a choice that the reference makes once it is favoured."""
    wanted: Any = want.outputs
    (picks, order), (true_picks, true_order) = got["indices"].cpu().sort(1), wanted["indices"].sort(1)
    differ, logits = (picks != true_picks).any(1), want.inputs["logits"]
    assert isinstance(logits, Tensor)
    favour = torch.full_like(logits, -1).scatter_(1, picks.clamp(0, logits.shape[1] - 1), 1)
    rounding = _TOLERANCE[logits.dtype]
    least = rounding if want.options.get("round_scores") else _LEAST_NUDGE
    nudged = logits + favour * (least + rounding * logits.abs().nan_to_num(0, 0))
    again: Any = Call(want.form, want.inputs | {"logits": nudged}, {}, want.options).run(_reference).outputs
    weights = (
        got["weights"].cpu().gather(1, order)[~differ],
        wanted["weights"].gather(1, true_order)[~differ],
    )
    return {
        "weights": _measure(want, "weights", *weights),
        "indices": _choices(differ, (again["indices"].sort(1).values == picks).all(1)),
    }


def _pick_errors(got: Any, want: Call) -> dict[str, Error]:
    """Entries count in any order. A choice is a near tie if their true scores are as good as the best."""
    wanted: Any = want.outputs
    picks, true_picks = (side["picks"].cpu().sort(1).values for side in (got, wanted))

    def true_scores(indices: Tensor) -> Tensor:
        outputs: Any = {"picks": torch.empty_like(indices), "scores": torch.empty(indices.shape).double()}
        Call(want.form, want.inputs | {"keys_indices": indices}, outputs, want.options).run(_reference)
        return outputs["scores"]

    scores, best = true_scores(picks), true_scores(true_picks)
    allowed = tolerance_of(want) * best.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    near = ((scores == best) | ((scores - best).abs() <= allowed)).all(1)
    near &= ~((picks.diff(dim=1) == 0) & (picks[:, 1:] >= 0)).any(1)
    near &= (picks == -1).sum(1) == (true_picks == -1).sum(1)
    return {"picks": _choices((picks != true_picks).any(1), near)}


def _type_of(value: Value | None) -> Any:
    return value is not None and (
        tuple(value.shape),
        (value.codes if isinstance(value, Packed) else value).dtype,
    )


def errors(got: Call, want: Call) -> dict[str, Error]:
    """For each output of `want`, the reference's call on the CPU."""
    found = {
        name: Error("absent, or of another shape or dtype", True)
        for name, value in want.outputs.items()
        if _type_of(got.outputs.get(name)) != _type_of(value)
    }
    if not found and want.form.function == "route":
        found = _route_errors(got.outputs, want)
    elif not found and "picks" in want.outputs:
        found = _pick_errors(got.outputs, want)
    return {
        name: found.get(name) or _measure(want, name, got.outputs[name], value)
        for name, value in want.outputs.items()
    }
