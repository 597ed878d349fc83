"""The mixture-of-experts feed-forward."""

import math
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Annotated, NamedTuple, Self

import torch
from torch import Tensor

from hmc_kernels._core import dispatch
from hmc_kernels._core.checks import (
    FLOATS,
    INTEGERS,
    QUANTIZABLE,
    check,
    check_rank,
    check_type,
    check_weight,
)
from hmc_kernels._core.compare import INT8_TOLERANCE, MXFP8_TOLERANCE, Error, measure
from hmc_kernels._core.decode import values
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.kernel import Matmul, Out, matmul_size, operands
from hmc_kernels._core.lora import LoRAGradients, LoRAWeights
from hmc_kernels._core.operator import KernelOperator, Needs, compute_dtype, require_saved
from hmc_kernels._core.quantized import ROWWISE, QuantizedWeight, Weight
from hmc_kernels._core.records import (
    NoGrad,
    Parameter,
    Record,
    Reduction,
    Stored,
    Tokens,
    map_tensors,
    tensors_in,
)
from hmc_kernels._core.size_classes import GROUPS, RowClass
from hmc_kernels._core.strides import EMPTY, Allocator
from hmc_kernels._options import Activation, require
from hmc_kernels._reference.common import argsort_ids, widened
from hmc_kernels._reference.rows import Rows

SWIGLU = Activation()
_FACTORS = "gate_up_inward gate_up_outward down_inward down_outward"


def moe_ffn(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = SWIGLU,
    mxfp8: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Run each token through its experts, and sum the weighted results.

    x [T, H], indices and weights [T, K], gate_up [E, 2I, H], down [E, H, I] -> [T, H] in x's dtype.
    The optional biases are [E, 2I] and [E, H]. An activation without a gate has I in place of 2I.

    The stacks have x's dtype or float32, and may be transposed views: they are read where they lie. Under
    autocast, float32 stacks are multiplied in the autocast dtype. A token may name an expert twice. An index
    of E marks an unused slot, which adds nothing and gets a zero gradient, as does an expert with no tokens.
    T may be 0. Backward keeps the inputs and the projected rows [T * K, 2I].

    With `mxfp8`, both operands of every product, forward and backward, are rounded to E4M3 under ceil scales
    along the contracted axis, and the projected rows are kept in 8 bits. Rounding is straight-through.
    """
    check_rank("gate_up", gate_up, "E, 2I, H")
    check_rank("down", down, "E, H, I")
    check_rank("x", x, "T, H", QUANTIZABLE if mxfp8 else FLOATS)
    call = MoeFfn(
        x=x.to(compute_dtype(x, gate_up)),
        indices=indices,
        weights=weights,
        gate_up=gate_up,
        down=down,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        activation=activation,
        mxfp8=bool(mxfp8),
    )
    return call.apply(backend).y.to(x.dtype)


class Order(NamedTuple):
    """The slots, stably sorted by expert, with the unused ones last. A row is a slot in this order.

    Attributes:
        ends: Of each expert's rows [E], in int32 like the next three.
        places: Each slot's row.
        slots, tokens, weights: Each row's place in [T * K], its token, and its weight in float32.
    """

    ends: Tensor
    places: Tensor
    slots: Tensor
    tokens: Tensor
    weights: Tensor

    @classmethod
    def allocate(cls, empty: Allocator, indices: Tensor, experts: int) -> "Order":
        count = indices.numel()
        ends, places, slots, tokens = [
            empty(indices, (n,), torch.int32) for n in (experts, count, count, count)
        ]
        return Order(ends, places, slots, tokens, empty(indices, (count,), torch.float32))

    def fill(self, indices: Tensor, weights: Tensor) -> None:
        ids, slots = indices.flatten(), argsort_ids(indices.flatten())
        experts = torch.arange(len(self.ends), dtype=ids.dtype, device=ids.device)
        self.ends.copy_(torch.searchsorted(ids[slots], experts, right=True))
        self.places[slots] = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
        self.slots.copy_(slots)
        self.tokens.copy_(slots // indices.shape[1])
        self.weights.copy_(weights.flatten()[slots])


class MoeSaved(Record):
    """A row for each slot, in expert order. Those of the unused slots come last, and may hold anything."""

    projected: Weight | None = None  # [T * K, 2I]
    gate_up_lora_hidden: Annotated[Tensor | None, Stored("gate_up_narrow")] = None  # [T * K, rank], scaled
    down_lora_hidden: Annotated[Tensor | None, Stored("down_narrow")] = None
    order: Annotated[Order | None, Stored(None)] = None  # kept on a GPU, where sorting takes launches


class MoeOutputs(Record):
    y: Tokens[Tensor]
    saved: NoGrad[MoeSaved]


class MoeGradients(Record):
    grad_x: Tokens[Tensor | None] = None
    grad_weights: Tokens[Tensor | None] = None
    grad_gate_up: Reduction[Tensor | None] = None
    grad_down: Reduction[Tensor | None] = None
    grad_gate_up_bias: Reduction[Tensor | None] = None
    grad_down_bias: Reduction[Tensor | None] = None
    grad_gate_up_adapter: Annotated[Reduction[LoRAGradients], Stored("grad_gate_up")]
    grad_down_adapter: Annotated[Reduction[LoRAGradients], Stored("grad_down")]


class MoeCall(KernelOperator[Out]):
    """What both passes take. A quantized stack is frozen. Adapters and their inputs are never rounded.

    `int8_activations` rounds the inputs of forward's products, straight-through.
    """

    task_tokens = 128
    reads_from_disk = True

    x: Tokens[Tensor]
    indices: Tokens[Tensor]
    weights: Tokens[Tensor]
    gate_up: Parameter[Weight]
    down: Parameter[Weight]
    gate_up_bias: Parameter[Tensor | None] = None
    down_bias: Parameter[Tensor | None] = None
    gate_up_adapter: Annotated[Parameter[LoRAWeights | None], Stored("gate_up")] = None
    down_adapter: Annotated[Parameter[LoRAWeights | None], Stored("down")] = None
    activation: Activation = SWIGLU
    mxfp8: bool = False
    int8_activations: bool = False

    def check(self) -> None:
        require(not (self.mxfp8 and self.int8_activations), "activations cannot be both MXFP8 and int8")
        check_type("activation", self.activation, Activation)
        x = check_rank("x", self.x, "T, H", QUANTIZABLE if self.mxfp8 else FLOATS)
        check_rank("indices", self.indices, "T, K", INTEGERS)
        (tokens, hidden), top_k, (experts, _, width) = x.shape, self.indices.shape[1], self.down.shape
        if 0 in (hidden, top_k, experts, width):
            raise ValueError(f"only T may be 0, but H, K, E, I are {hidden}, {top_k}, {experts}, {width}")
        stored, floats = (x.dtype, torch.float32), FLOATS if x.dtype == torch.float64 else QUANTIZABLE
        projected, letters = self.activation._inputs * width, "2I" if self.activation._inputs == 2 else "I"
        check("indices", self.indices, "T, K", (tokens, top_k), x, INTEGERS)
        check("weights", self.weights, "T, K", (tokens, top_k), x, floats)
        check_weight("down", self.down, "E, H, I", (experts, hidden, width), x, stored)
        check_weight("gate_up", self.gate_up, f"E, {letters}, H", (experts, projected, hidden), x, stored)
        if self.gate_up_bias is not None:
            check("gate_up_bias", self.gate_up_bias, f"E, {letters}", (experts, projected), x, stored)
        if self.down_bias is not None:
            check("down_bias", self.down_bias, "E, H", (experts, hidden), x, stored)
        if self.gate_up_adapter is not None:
            self.gate_up_adapter.check("gate_up", self.gate_up, x, floats)
        if self.down_adapter is not None:
            self.down_adapter.check("down", self.down, x, floats)

    def matmul(self) -> Matmul | None:
        """Where values are decoded or rounded on the way in, no matmul would repay doing that in torch."""
        plain = isinstance(self.gate_up, Tensor) and isinstance(self.down, Tensor) and not self.mxfp8
        return matmul_size(self.indices.numel(), self.down.shape[0]) if plain else None

    def reference(self, out: Out) -> None:
        self.compute(Rows(self.indices, self.down.shape[0], self.mxfp8), out)

    def compute(self, rows: Rows, out: Out) -> None:
        """A backend may bring its own kind of `Rows`."""
        raise NotImplementedError

    def _forward(self, rows: Rows, saved: MoeSaved) -> Tensor:
        x, int8 = rows.spread(self.x), self.int8_activations
        if saved.order is not None:
            saved.order.fill(self.indices, self.weights)
        x = rows.project(
            x, self.gate_up, self.gate_up_bias, self.gate_up_adapter, saved.gate_up_lora_hidden, int8
        )
        if saved.projected is not None:
            rows.save(x, saved.projected)
        x = rows.activate(x, self.activation)
        x = rows.project(x, self.down, self.down_bias, self.down_adapter, saved.down_lora_hidden, int8)
        return rows.combine(x, self.weights)

    def _flop(self, gate_up_products: int, down_products: int) -> float:
        first, second = (math.prod(stack.shape[1:]) for stack in (self.gate_up, self.down))
        return 2 * self.indices.numel() * (first * gate_up_products + second * down_products)

    def bytes(self, out: Out) -> float:
        idle = max(0, 1 - self.indices.numel() / self.down.shape[0])
        return super().bytes(out) - idle * sum(t.nbytes for t in tensors_in((self.gate_up, self.down)))

    def unused(self, stored: str, outputs: Collection[str]) -> slice | None:
        by_slot = stored in ("projected", "gate_up_narrow", "down_narrow")
        return slice(int((self.indices != self.down.shape[0]).sum()), None) if by_slot else None

    def tolerance(self) -> float | None:
        return MXFP8_TOLERANCE if self.mxfp8 else INT8_TOLERANCE if self.int8_activations else None

    def _row_class(self) -> RowClass:
        return RowClass.of(self.indices.shape[0], self.down.shape[0], self.indices.shape[1], self.mxfp8)

    def sample_sizes(self) -> Hashable:
        ranks = tuple(adapter and adapter.rank for adapter in (self.gate_up_adapter, self.down_adapter))
        return self._row_class(), self.indices.shape[1], *self.down.shape[1:], ranks

    def _sample(self, saved: MoeSaved, draw: Draw) -> tuple[Self, MoeSaved]:
        (real_experts, hidden, width), top_k, rows = self.down.shape, self.indices.shape[1], self._row_class()
        # The fewest tokens that are aligned as the call's are may need more experts, to leave each few rows.
        least = top_k * max(rows.alignments[:1], default=1)
        experts = max(GROUPS, min(real_experts, least // (rows.tile + 1) + 1))
        tokens = rows.fewest(experts, top_k)
        # Expert 0 may fill more than a tile, expert 1 is idle, and the last id marks unused slots.
        ids = draw.integers(self.indices, experts + 2, tokens, top_k)
        reach = min(max((self.activation.limit or 0) / 2, 1), 5)  # so that some values pass the limit
        call = draw.record(
            self,
            tokens,
            experts,
            indices=ids.masked_fill((ids == 1) | (ids > experts), 0),
            gate_up=draw.like(
                self.gate_up, experts, self.gate_up.shape[1], hidden, size=reach * hidden**-0.5
            ),
            down=draw.like(self.down, experts, hidden, width, size=width**-0.5),
            gate_up_adapter=draw.adapter(self.gate_up_adapter, experts),
            down_adapter=draw.adapter(self.down_adapter, experts),
        )
        order = saved.order and map_tensors(Tensor.zero_, Order.allocate(EMPTY, ids, experts))
        return call, draw.record(saved, others=tokens * top_k, order=order)


class MoeFfn(MoeCall[MoeOutputs]):
    name = "moe_ffn"
    stages = {
        "dispatch": "x indices",
        "turn_factors": _FACTORS,
        "shrink1": "gate_up_inward gate_up_narrow | x",
        "gmm1": "x gate_up gate_up_bias gate_up_inward gate_up_outward gate_up_narrow projected",
        "swiglu": "projected",
        "shrink2": "down_inward down_narrow",
        "gmm2": "down down_bias down_outward down_narrow",
        "keep": "projected",
        "combine": "indices weights y",
    }

    def outputs(self, empty: Allocator, needs: Needs) -> MoeOutputs:
        x, shape, saved = self.x, (self.indices.numel(), self.gate_up.shape[1]), MoeSaved()
        if needs:
            saved.projected = empty.quantized(x, shape, ROWWISE) if self.mxfp8 else empty(x, shape)
            if self.gate_up_adapter is not None:
                saved.gate_up_lora_hidden = empty.wide(x, shape[0], self.gate_up_adapter.rank)
            if self.down_adapter is not None:
                saved.down_lora_hidden = empty.wide(x, shape[0], self.down_adapter.rank)
            if dispatch.served_by(x) == "triton":
                saved.order = Order.allocate(empty, self.indices, self.down.shape[0])
        return MoeOutputs(y=empty(x), saved=saved)

    def compute(self, rows: Rows, out: MoeOutputs) -> None:
        out.y.copy_(self._forward(rows, out.saved))

    def save_for_backward(self, out: MoeOutputs, needs: Needs) -> object:
        return self, out.saved

    def backward(self, out: MoeOutputs, grad: MoeOutputs, needs: Needs, backend: str) -> MoeGradients:
        require_saved(out.saved.projected, self.name)
        return MoeFfnBackward(**vars(self), saved=out.saved, grad_y=grad.y).apply(backend, needs)

    def flop(self, out: MoeOutputs) -> float:
        return self._flop(1, 1)

    def sample(self, out: MoeOutputs, draw: Draw) -> tuple[Self, MoeOutputs]:
        call, saved = self._sample(out.saved, draw)
        return call, draw.record(out, len(call.x), saved=saved)

    def sample_errors(self, got: MoeOutputs, want: MoeOutputs, allowed: float) -> list[Error]:
        """A device's backward may multiply the unused rows by zero, so its forward zeroes them."""
        unused = self.unused("projected", ())
        own, true = (
            [
                (values(rows, torch.float32) if isinstance(rows, QuantizedWeight) else rows)[unused]
                for _, rows in operands(replace(side.saved, order=None))
            ]
            for side in (got, want)
        )
        return [measure(own, true, allowed)]


class MoeFfnBackward(MoeCall[MoeGradients]):
    name = "moe_ffn_backward"
    stages = {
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
        "factor_grad": "grad_gate_up_inward grad_gate_up_outward grad_down_inward grad_down_outward"
        " | x grad_y gate_up_narrow down_narrow",
        "bias_grad": "grad_gate_up_bias grad_down_bias | grad_y weights",
        "combine_grad": "grad_x | indices",
    }

    saved: MoeSaved
    grad_y: Tokens[Tensor]

    def check(self) -> None:
        super().check()  # parameters can be replaced between the passes
        x, saved, slots = self.x, self.saved, self.indices.numel()
        check_weight(
            "the saved rows", saved.projected, "T * K, 2I", (slots, self.gate_up.shape[1]), x, (x.dtype,)
        )
        for adapter, hidden in (
            (self.gate_up_adapter, saved.gate_up_lora_hidden),
            (self.down_adapter, saved.down_lora_hidden),
        ):
            if adapter is not None:
                check("lora_hidden", hidden, "T * K, rank", (slots, adapter.rank), x, FLOATS[2:])

    def outputs(self, empty: Allocator, needs: Needs) -> MoeGradients:
        def factors(name: str, adapter: LoRAWeights | None) -> LoRAGradients:
            wanted = (factor for factor in ("lora_a", "lora_b") if f"{name}_{factor}" in needs)
            return LoRAGradients(
                **{factor: empty.factor_gradient(getattr(adapter, factor)) for factor in wanted}
            )

        return MoeGradients(
            **empty.gradients(self, needs),
            grad_gate_up_adapter=factors("gate_up_adapter", self.gate_up_adapter),
            grad_down_adapter=factors("down_adapter", self.down_adapter),
        )

    def compute(self, rows: Rows, out: MoeGradients) -> None:
        grad, weight, saved = rows.spread(self.grad_y), rows.of_slot(self.weights), self.saved
        projected = require_saved(saved.projected, "moe_ffn")
        if isinstance(projected, QuantizedWeight):
            projected = values(projected, self.x.dtype)
        projected = projected[: rows.count]
        activated = rows.activate(projected, self.activation)
        unweighted = rows.multiply(grad, self.down)
        if self.down_adapter is not None:
            unweighted += rows.adapter_backward(
                self.down_adapter, saved.down_lora_hidden, grad, activated, weight, out.grad_down_adapter
            )
        if out.grad_weights is not None:
            dots = (widened(unweighted) * activated).sum(1, keepdim=True)
            if self.down_bias is not None:
                dots += (widened(grad) * rows.of_expert(self.down_bias)).sum(1, keepdim=True)
            out.grad_weights.copy_(rows.by_slot(dots)[..., 0])
        if out.grad_down is not None:
            rows.outer(grad, activated.mul_(weight), out.grad_down)
        if out.grad_down_bias is not None:
            rows.sum_by_expert(widened(grad) * weight, out.grad_down_bias)
        del grad, activated
        grad = rows.activate_backward(unweighted.mul_(weight), projected, self.activation)
        if out.grad_gate_up is not None:
            rows.outer(grad, rows.spread(self.x), out.grad_gate_up)
        if out.grad_gate_up_bias is not None:
            rows.sum_by_expert(grad, out.grad_gate_up_bias)
        extra = None
        if self.gate_up_adapter is not None:
            adapter, hidden, x = self.gate_up_adapter, saved.gate_up_lora_hidden, self.x
            extra = rows.adapter_backward(adapter, hidden, grad, rows.spread(x), 1, out.grad_gate_up_adapter)
        if out.grad_x is not None:
            inputs = rows.multiply(grad, self.gate_up)
            rows.sum_by_token(inputs if extra is None else inputs.add_(extra), out.grad_x)

    def flop(self, out: MoeGradients) -> float:
        return self._flop(
            (out.grad_x is not None) + (out.grad_gate_up is not None), 1 + (out.grad_down is not None)
        )

    def sample(self, out: MoeGradients, draw: Draw) -> tuple[Self, MoeGradients]:
        call, saved = self._sample(self.saved, draw)
        experts = call.down.shape[0]
        call._forward(Rows(call.indices, experts, call.mxfp8), saved)
        return replace(call, saved=saved), draw.record(out, len(call.x), experts)
