"""Plain modules over the operators. Parameters are named and laid out as in transformers."""

import torch
from torch import Tensor, nn

from hmc_kernels._backends import multicore
from hmc_kernels._core.checks import check_rank
from hmc_kernels._core.dispatch import check_backend
from hmc_kernels._core.operator import compute_dtype
from hmc_kernels._ops.mhc import MIXING, Mhc
from hmc_kernels._ops.moe_ffn import SWIGLU, MoeFfn
from hmc_kernels._ops.route import Route
from hmc_kernels._options import Activation, Mixing, Routing, require, require_counts


class Gate(nn.Module):
    """Projects tokens to logits and routes them: x [..., H] -> (logits [T, E], weights, indices [T, K]).

    `selection_bias` and `vision_bias` add float32 buffers `bias` and `vision_bias` [E], which start at zero.
    `hash_vocab_size` adds a buffer `hash_table` [vocabulary, K] that routes by token id instead.
    """

    bias: Tensor | None
    vision_bias: Tensor | None
    hash_table: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        routing: Routing,
        *,
        selection_bias: bool = False,
        vision_bias: bool = False,
        hash_vocab_size: int | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_counts(hidden_size=hidden_size, num_experts=num_experts)
        check_backend(backend)
        routing._check_fits(num_experts)
        self.routing, self.backend = routing, backend
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, device=device, dtype=dtype))
        for name, wanted in (("bias", selection_bias), ("vision_bias", vision_bias)):
            buffer = torch.empty(num_experts, device=device, dtype=torch.float32) if wanted else None
            self.register_buffer(name, buffer)
        table = None
        if hash_vocab_size is not None:
            require_counts(hash_vocab_size=hash_vocab_size)
            require(not (selection_bias or vision_bias), "a gate that routes by hash takes no bias")
            table = torch.empty(hash_vocab_size, routing.top_k, device=device, dtype=torch.int64)
        self.register_buffer("hash_table", table)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        num_experts, hidden_size = self.weight.shape
        nn.init.normal_(self.weight, std=hidden_size**-0.5)
        for bias in (self.bias, self.vision_bias):
            if bias is not None:
                bias.zero_()
        if self.hash_table is not None:  # deal the experts out in turn, so that the load starts even
            self.hash_table.copy_(
                torch.arange(self.hash_table.numel()).view_as(self.hash_table) % num_experts
            )

    def forward(
        self, x: Tensor, *, vision_mask: Tensor | None = None, token_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if x.shape[-1:] != self.weight.shape[1:]:
            raise ValueError(f"x has shape {list(x.shape)}, but the gate needs [..., {self.weight.shape[1]}]")
        logits = nn.functional.linear(x.reshape(-1, x.shape[-1]), self.weight)
        call = Route(
            logits=logits,
            bias=self.bias,
            vision_bias=self.vision_bias,
            vision_mask=None if vision_mask is None else vision_mask.reshape(-1),
            hash_table=self.hash_table,
            token_ids=None if token_ids is None else token_ids.reshape(-1),
            dtype=logits.dtype,
            routing=self.routing,
        )
        out = multicore.gate(call, self.backend) or call.apply(self.backend)
        return logits, out.weights, out.indices

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]} -> {self.weight.shape[0]} experts, top_k={self.routing.top_k}"


class Experts(nn.Module):
    """A stack of feed-forward experts: x [..., H], indices and weights [T, K] -> [..., H]."""

    gate_up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        activation: Activation = SWIGLU,
        *,
        bias: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_counts(hidden_size=hidden_size, intermediate_size=intermediate_size, num_experts=num_experts)
        check_backend(backend)
        self.activation, self.backend = activation, backend

        def stack(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        projected = activation._inputs * intermediate_size
        self.gate_up_proj = stack(projected, hidden_size)
        self.down_proj = stack(hidden_size, intermediate_size)
        self.register_parameter("gate_up_proj_bias", stack(projected) if bias else None)
        self.register_parameter("down_proj_bias", stack(hidden_size) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.gate_up_proj, self.down_proj):
            nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
        for bias in (self.gate_up_proj_bias, self.down_proj_bias):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        rows = check_rank("x", x.reshape(-1, x.shape[-1]), "T, H")
        call = MoeFfn(
            x=rows.to(compute_dtype(rows, self.gate_up_proj)),
            indices=indices,
            weights=weights,
            gate_up=self.gate_up_proj,
            down=self.down_proj,
            gate_up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
            activation=self.activation,
        )
        y = multicore.experts(call, self.backend)
        return (call.apply(self.backend).y if y is None else y).to(x.dtype).view(x.shape)

    def extra_repr(self) -> str:
        num_experts, hidden_size, intermediate_size = self.down_proj.shape
        return f"{num_experts} x ({hidden_size} -> {intermediate_size}), {self.activation.function}"


class HyperBoundary(nn.Module):
    """Ends a block and starts the next: (streams, y, pre, post, comb) -> (streams, pre, post, comb, input).

    The first block of a model has no `y` and no mixes: pass the streams alone. `shifted` collapses with the
    last block's `pre`, as DeepSeek-V4.1 does; the first block then takes stream 0. The parameters are
    float32, and are named as in transformers, with `weight` the norm's gain.
    """

    def __init__(
        self,
        hidden_size: int,
        streams: int = 4,
        mixing: Mixing = MIXING,
        *,
        shifted: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        require_counts(hidden_size=hidden_size, streams=streams)
        check_backend(backend)
        self.streams, self.mixing, self.shifted, self.backend = streams, mixing, shifted, backend

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=torch.float32))

        mixes = (2 + streams) * streams
        self.fn = parameter(mixes, streams * hidden_size)
        self.scale = parameter(3)
        self.base = parameter(mixes)
        self.weight = parameter(hidden_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.fn, std=self.fn.shape[1] ** -0.5)
        nn.init.zeros_(self.base)
        nn.init.ones_(self.scale)
        nn.init.ones_(self.weight)

    def forward(
        self,
        x: Tensor,
        y: Tensor | None = None,
        pre: Tensor | None = None,
        post: Tensor | None = None,
        comb: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
        if y is None:
            require(pre is None and post is None and comb is None, "mixes need the last block's output y")
            y, post = torch.zeros_like(x.select(-2, 0)), x.new_zeros(x.shape[:-1])
            pre = post + (torch.arange(x.shape[-2], device=x.device) == 0)
        elif post is None or comb is None or (self.shifted and pre is None):
            raise ValueError("y needs the last block's post and comb, and if shifted its pre")
        call = Mhc(
            x=x,
            y=y,
            last_pre=pre if self.shifted else None,
            last_post=post,
            last_comb=comb,
            phi=self.fn,
            alpha=self.scale,
            bias=self.base,
            gain=self.weight,
            mixing=self.mixing,
        )
        out = multicore.boundary(call, self.backend) or call.mix((3, 2), True, self.backend)
        return out.x_out, out.pre, out.post, out.comb, out.out  # type: ignore[return-value]

    def extra_repr(self) -> str:
        return f"{self.streams} x {len(self.weight)}, shifted={self.shifted}"
