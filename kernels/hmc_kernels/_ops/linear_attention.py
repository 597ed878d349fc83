"""Linear attention: the gated delta rule and Mamba-2's scan, with their convolution and their norm."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._core.checks import FLOATS, QUANTIZABLE, check, check_rank, check_tensor, check_type
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.kernel import Out, operands
from hmc_kernels._core.operator import KernelOperator, Needs, require_saved
from hmc_kernels._core.records import Masked, NoGrad, Parameter, Record, Reduction, Tokens, fields_of
from hmc_kernels._core.strides import Allocator
from hmc_kernels._options import Recurrence, require
from hmc_kernels._reference.common import widened, without_autocast
from hmc_kernels._reference.scan import Operands, Scan
from hmc_kernels._reference.scan_stages import Convolution, GatedNorm, UnitLength

T = TypeVar("T")
#: Forward keeps a state for each chunk of this many tokens: kChunkTokens in api.h.
CHUNK = 128
#: The chunks that the reference takes at a time. A CPU gains from its cache, and a device from few launches.
_CHUNKS_ON_CPUS, _CHUNKS_ON_DEVICES = 1, 16


def linear_attention(
    x: Tensor,
    conv_weight: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    recurrence: Recurrence,
    *,
    conv_bias: Tensor | None = None,
    skip: Tensor | None = None,
    gate: Tensor | None = None,
    norm_weight: Tensor | None = None,
    state: Tensor | None = None,
    conv_state: Tensor | None = None,
    starts: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """A causal convolution with SiLU, a recurrence for each of H heads, and a gated RMSNorm.

    x [B, T, C] -> y [B, T, H * V] in x's dtype, the last `state`, and the last `conv_state`.

    The channels of x are the queries, keys and values; for Mamba-2 they are x, B and C, which are values,
    keys and queries. T is at least 1. Gradients reach every float.

    Args:
        conv_weight: [C, W].
        log_decay: At most 0. [B, T, H], or for the delta rule [B, T, H, K].
        beta: [B, T, H]. For Mamba-2 it is the time step.
        skip: [H]. Each head's values times this are added to its output.
        gate: [B, T, H * V]. Without it and `norm_weight`, there is no norm.
        norm_weight: [V], or for Mamba-2 [H * V].
        state: float32 [B, H, K, V], or for Mamba-2 [B, H, V, K].
        conv_state: [B, C, any length]: the inputs before x.
        starts: bool [B, T]. Where it is set an example starts, which sees nothing before it.
        mask: bool [B, T]. Where it is clear the convolution gives 0.
    """
    out = LinearAttention(
        x=x,
        conv_weight=conv_weight,
        conv_bias=conv_bias,
        log_decay=log_decay,
        beta=beta,
        skip=skip,
        gate=gate,
        norm_weight=norm_weight,
        state=state,
        conv_state=conv_state,
        starts=starts,
        mask=mask,
        recurrence=recurrence,
        returns_state=True,
    ).apply(backend)
    assert out.final_state is not None
    last = next_conv_state(x, conv_state, width := conv_weight.shape[1])
    if starts is not None:  # the next call must not see an earlier example either
        examples = functional.pad(starts[:, -width:], (max(0, width - x.shape[1]), 0)).cumsum(1)
        last = last * (examples == examples[:, -1:])[:, None]
    return out.y, out.final_state, last


def next_conv_state(x: Tensor, conv_state: Tensor | None, width: int) -> Tensor:
    """[B, C, width]: the last inputs, with zeros before the first. Its channels are contiguous."""
    parts = [x[:, -width:]]
    if conv_state is not None and x.shape[1] < width:
        parts.insert(0, conv_state.mT[:, x.shape[1] - width :])
    last = torch.cat(parts, 1)
    return (last if last.shape[1] == width else functional.pad(last, (0, 0, width - last.shape[1], 0))).mT


class Scanned(Record):
    y: Tokens[Tensor]
    final_state: Tensor | None
    scanned: Tokens[NoGrad[Tensor | None]]  # y before the norm
    chunk_states: NoGrad[Tensor | None]  # [B, chunks - 1, ...]


class ScanGradients(Record):
    """There is one for each operand that is present."""

    grad_x: Tokens[Tensor]
    grad_conv_weight: Reduction[Tensor]
    grad_conv_bias: Reduction[Tensor | None]
    grad_log_decay: Tokens[Tensor]
    grad_beta: Tokens[Tensor]
    grad_skip: Reduction[Tensor | None]
    grad_gate: Tokens[Tensor | None]
    grad_norm_weight: Reduction[Tensor | None]
    grad_state: Tensor | None
    grad_conv_state: Tensor | None


class ScanCall(KernelOperator[Out]):
    """`linear_attention` describes the operands."""

    x: Tokens[Tensor]
    conv_weight: Parameter[Tensor]
    conv_bias: Parameter[Tensor | None] = None
    log_decay: Tokens[Masked[Tensor]]
    beta: Tokens[Tensor]
    skip: Parameter[Tensor | None] = None
    gate: Tokens[Tensor | None] = None
    norm_weight: Parameter[Tensor | None] = None
    state: Tensor | None = None
    conv_state: Tensor | None = None
    starts: Tokens[Tensor | None] = None
    mask: Tokens[Tensor | None] = None
    recurrence: Recurrence
    returns_state: bool = False

    @property
    def is_delta(self) -> bool:
        return self.recurrence.rule == "delta"

    @property
    def values_width(self) -> int:
        """H * V"""
        return self.x.shape[2] - 2 * self.recurrence.key_heads * self.recurrence.key_width

    @property
    def norm_width(self) -> int:
        return self.values_width // (self.beta.shape[2] if self.is_delta else self.recurrence.key_heads)

    @property
    def state_shape(self) -> tuple[int, ...]:
        heads, keys = self.beta.shape[2], self.recurrence.key_width
        values = self.values_width // heads
        return self.x.shape[0], heads, *((keys, values) if self.is_delta else (values, keys))

    def check(self) -> None:
        check_type("recurrence", self.recurrence, Recurrence)
        x, key_heads, key_width = self.x, self.recurrence.key_heads, self.recurrence.key_width
        batch, tokens, channels = check_rank("x", x, "B, T, C").shape
        heads = check_rank("beta", self.beta, "B, T, H").shape[2]
        width = check_rank("conv_weight", self.conv_weight, "C, W").shape[1]
        require(batch and tokens, f"x has shape {list(x.shape)}, but must have a token")
        require(width, f"conv_weight has shape {list(self.conv_weight.shape)}, but must have a tap")
        require(
            heads and heads % key_heads == 0, f"beta's {heads} heads do not split among {key_heads} key heads"
        )
        require(
            self.values_width > 0 and self.values_width % heads == 0,
            f"x has {channels} channels, which are not the queries and keys of {key_heads} heads of "
            f"{key_width} and the values of {heads} heads",
        )
        require((self.gate is None) == (self.norm_weight is None), "the norm needs both gate and norm_weight")
        decays = (key_width,) * (
            self.is_delta and check_tensor("log_decay", self.log_decay, FLOATS).ndim == 4
        )
        history = (
            0 if self.conv_state is None else check_rank("conv_state", self.conv_state, "B, C, L").shape[2]
        )
        shapes = {
            "conv_weight": ("C, W", (channels, width)),
            "conv_bias": ("C", (channels,)),
            "beta": ("B, T, H", (batch, tokens, heads)),
            "log_decay": ("B, T, H, K" if decays else "B, T, H", (batch, tokens, heads, *decays)),
            "skip": ("H", (heads,)),
            "gate": ("B, T, H * V", (batch, tokens, self.values_width)),
            "norm_weight": ("V", (self.norm_width,)) if self.is_delta else ("H * V", (self.values_width,)),
            "conv_state": ("B, C, L", (batch, channels, history)),
        }
        for name, (layout, shape) in shapes.items():
            if (tensor := getattr(self, name)) is not None:
                check(name, tensor, layout, shape, x, QUANTIZABLE if x.dtype in QUANTIZABLE else FLOATS)
        if self.state is not None:
            layout, wide = (
                "B, H, K, V" if self.is_delta else "B, H, V, K",
                torch.promote_types(x.dtype, torch.float32),
            )
            check("state", self.state, layout, self.state_shape, x, (wide,))
        for name in ("starts", "mask"):
            if (tensor := getattr(self, name)) is not None:
                check(name, tensor, "B, T", (batch, tokens), x, (torch.bool,))

    def tokens(self, part: slice) -> Self:
        """The call on some of its tokens."""
        found: dict[str, Any] = {f.attribute: x[:, part] for f, x in operands(self) if f.kind == "tokens"}  # type: ignore[index]
        return replace(self, **found)

    def _pieces(self) -> list[slice]:
        step, tokens = CHUNK * (_CHUNKS_ON_CPUS if self.x.is_cpu else _CHUNKS_ON_DEVICES), self.x.shape[1]
        return [slice(first, min(first + step, tokens)) for first in range(0, tokens, step)]

    def _as_stored(self, state: Tensor) -> Tensor:
        """[..., K, V] as the rule stores it, or back."""
        return state if self.is_delta else state.mT

    def _or_zeros(self, state: Tensor | None) -> Tensor:
        if state is None:
            state = widened(self.x.new_zeros(())).expand(self.state_shape)
        return self._as_stored(state)

    def flop(self, out: Out) -> float:
        products = (3 if self.is_delta else 2) * (1 if isinstance(out, Scanned) else 8 / 3)
        return 2 * products * self.x.shape[:2].numel() * self.values_width * self.recurrence.key_width

    def sample_sizes(self) -> Hashable:
        return self.x.shape[1] > CHUNK, self.state_shape[1:], self.conv_weight.shape, self.log_decay.ndim

    def sample(self, out: Out, draw: Draw) -> tuple[Self, Out]:
        tokens = min(self.x.shape[1], CHUNK) + 5 * (self.x.shape[1] > CHUNK)

        def drawn(record: Record) -> Iterator[tuple[str, Tensor]]:
            for field, x in operands(record):
                assert isinstance(x, Tensor)
                leading = {"tokens": (2, tokens), "other": (2, 1) if field.name == "chunk_states" else (2,)}
                first = leading.get(field.kind, ())
                yield field.attribute, draw.like(x, *first, *x.shape[len(first) :])

        call = replace(self, **dict(drawn(self)))  # type: ignore[arg-type]
        call.log_decay, call.beta = -call.log_decay.abs() / 4, call.beta.sigmoid()
        if call.starts is not None:
            call.starts = torch.arange(tokens, device="cpu").expand(2, -1) % 7 == 3
        return call, replace(out, **dict(drawn(out)))  # type: ignore[type-var]


class _Piece:
    """The reference's stages up to the norm, for some whole chunks."""

    def __init__(self, call: ScanCall[Out], tokens: slice, state: Tensor) -> None:
        self.call, self.tokens, before = call, tokens, call.conv_weight.shape[1] - 1
        earlier = next_conv_state(call.x[:, : tokens.start], call.conv_state, before + 1).mT[:, 1:]
        inputs = widened(torch.cat((earlier, call.x[:, tokens]), 1))
        starts, logs = call.starts, call.log_decay[:, tokens].to(inputs.dtype)
        logs = logs if logs.ndim == 4 else logs[..., None]
        if starts is not None:
            logs = logs.masked_fill(starts[:, tokens, None, None], -torch.inf)
            starts = functional.pad(starts, (before, 0))[:, tokens.start : tokens.stop + before]
        mask = None if call.mask is None else call.mask[:, tokens]
        self.conv = Convolution(inputs, call.conv_weight, call.conv_bias, starts, mask)
        key_heads, key_width, heads = call.recurrence.key_heads, call.recurrence.key_width, call.beta.shape[2]
        widths = self._ordered([key_heads * key_width] * 2 + [call.values_width])
        q, k, v = self._ordered([*self.conv.output().split(widths, 2)])
        q, k, self.v = (
            x.unflatten(2, (n, -1)).transpose(1, 2) for x, n in ((q, key_heads), (k, key_heads), (v, heads))
        )
        self.units = [UnitLength(q, key_width**-0.5), UnitLength(k, 1.0)] if call.is_delta else []
        q, k = (
            x.repeat_interleave(heads // key_heads, 1) for x in [unit.output for unit in self.units] or (q, k)
        )
        beta = call.beta[:, tokens, :, None].to(inputs.dtype)
        self.scan = Scan(
            Operands(q, k, self.v, logs.transpose(1, 2), beta.transpose(1, 2)), state, call.is_delta
        )

    def _ordered(self, parts: list[T]) -> list[T]:
        """From queries, keys and values to the order of the channels, or back."""
        return parts if self.call.is_delta else parts[::-1]

    def output(self) -> Tensor:
        out, skip = self.scan.output(), self.call.skip
        return (out if skip is None else out.addcmul_(skip[:, None, None], self.v)).transpose(1, 2).flatten(2)

    def channel_gradients(self, grads: Operands) -> Tensor:
        """Of the convolution's output."""
        shared = [x.unflatten(1, (self.call.recurrence.key_heads, -1)).sum(2) for x in grads[:2]]
        shared = [unit.gradient(x) for unit, x in zip(self.units, shared, strict=False)] or shared
        return torch.cat([x.transpose(1, 2).flatten(2) for x in self._ordered([*shared, grads.v])], 2)


class LinearAttention(ScanCall[Scanned]):
    name = "linear_attention"
    stages = {
        "conv": "x conv_weight conv_bias conv_state mask | starts",
        "scan": "log_decay beta skip state starts final_state chunk_states",
        "norm": "y gate norm_weight scanned",
    }

    def outputs(self, empty: Allocator, needs: Needs) -> Scanned:
        x, (batch, *each) = self.x, self.state_shape
        shape, later_chunks = (*x.shape[:2], self.values_width), (x.shape[1] - 1) // CHUNK
        return Scanned(
            y=empty(x, shape),
            final_state=empty.wide(x, batch, *each) if self.returns_state else None,
            scanned=empty(x, shape) if needs and self.gate is not None else None,
            chunk_states=empty.wide(x, batch, later_chunks, *each) if needs else None,
        )

    @without_autocast
    def reference(self, out: Scanned) -> None:
        state = self._or_zeros(self.state)
        for tokens in self._pieces():
            piece = _Piece(self, tokens, state)
            y, states = piece.output(), piece.scan.states
            state = states[:, :, -1]
            if out.chunk_states is not None:
                kept, step = (
                    out.chunk_states[:, tokens.start // CHUNK : tokens.stop // CHUNK],
                    CHUNK // piece.scan.length,
                )
                kept.copy_(self._as_stored(states[:, :, step::step][:, :, : kept.shape[1]]).transpose(1, 2))
            if out.scanned is not None:
                out.scanned[:, tokens] = y
            if self.gate is not None and self.norm_weight is not None:
                y = GatedNorm(
                    y, self.gate[:, tokens], self.norm_weight, self.norm_width, self.recurrence
                ).output()
            out.y[:, tokens] = y
        if out.final_state is not None:
            out.final_state.copy_(self._as_stored(state))

    def save_for_backward(self, out: Scanned, needs: Needs) -> object:
        return self, out.scanned, out.chunk_states

    def backward(self, out: Scanned, grad: Scanned, needs: Needs, backend: str) -> ScanGradients:
        return LinearAttentionBackward(
            **vars(self),
            scanned=out.scanned,
            chunk_states=require_saved(out.chunk_states, self.name),
            grad_y=torch.zeros_like(out.y) if grad.y is None else grad.y,
            grad_final_state=grad.final_state,
        ).apply(backend)


class LinearAttentionBackward(ScanCall[ScanGradients]):
    name = "linear_attention_backward"
    stages = {
        "conv": LinearAttention.stages["conv"],
        "norm_grad": "grad_y gate norm_weight scanned grad_gate grad_norm_weight",
        "scan_grad": "log_decay beta skip state starts chunk_states grad_final_state "
        "grad_log_decay grad_beta grad_skip grad_state",
        "conv_grad": "grad_x grad_conv_weight grad_conv_bias grad_conv_state",
    }

    scanned: Tokens[Tensor | None]
    chunk_states: Tensor
    grad_y: Tokens[Tensor]
    grad_final_state: Tensor | None

    def outputs(self, empty: Allocator, needs: Needs) -> ScanGradients:
        found: dict[str, Any] = {}
        for field in fields_of(ScanGradients):
            x = getattr(self, name := field.attribute.removeprefix("grad_"))
            order = (0, 2, 1) if name == "conv_state" else None
            found[field.attribute] = x if x is None else empty(x, order=order)
        return ScanGradients(**found)

    @without_autocast
    def reference(self, out: ScanGradients) -> None:
        (batch, _, channels), width = self.x.shape, self.conv_weight.shape[1]
        grad_state = self._or_zeros(self.grad_final_state)
        zeros, sums = grad_state.new_zeros, dict[str, Tensor]()
        sums["conv_weight"], sums["conv_bias"] = zeros(channels, width), zeros(channels)
        sums["skip"], sums["norm_weight"] = zeros(self.beta.shape[2]), zeros(1)
        carried = zeros(batch, width - 1, channels)
        for tokens in reversed(self._pieces()):
            state = self.chunk_states[:, tokens.start // CHUNK - 1] if tokens.start else self.state
            piece, grad = _Piece(self, tokens, self._or_zeros(state)), widened(self.grad_y[:, tokens])
            if self.gate is not None:
                assert self.scanned is not None and self.norm_weight is not None and out.grad_gate is not None
                scanned, gate = widened(self.scanned[:, tokens]), self.gate[:, tokens]
                norm = GatedNorm(scanned, gate, self.norm_weight, self.norm_width, self.recurrence)
                grad, out.grad_gate[:, tokens], grad_weight = norm.gradients(grad)
                sums["norm_weight"] = sums["norm_weight"] + grad_weight
            grad = grad.unflatten(2, (self.beta.shape[2], -1)).transpose(1, 2)
            grads, grad_state = piece.scan.gradients(grad, grad_state)
            if self.skip is not None:
                grads.v.addcmul_(self.skip[:, None, None], grad)
                sums["skip"] += (grad * piece.v).sum((0, 2, 3))
            for whole, part in ((out.grad_log_decay, grads.log_decay), (out.grad_beta, grads.beta)):
                whole[:, tokens] = part.transpose(1, 2).view_as(whole[:, tokens])
            grad_inputs = functional.pad(carried, (0, 0, tokens.stop - tokens.start, 0))
            grad = piece.channel_gradients(grads)
            piece.conv.add_gradients(grad, grad_inputs, sums["conv_weight"], sums["conv_bias"])
            carried, out.grad_x[:, tokens] = grad_inputs[:, : width - 1], grad_inputs[:, width - 1 :]
        if self.conv_state is not None:
            sums["conv_state"] = functional.pad(carried.mT, (self.conv_state.shape[2] - width + 1, 0))
        for name, total in (sums | {"state": self._as_stored(grad_state)}).items():
            if (target := getattr(out, f"grad_{name}")) is not None:
                target.copy_(total)
