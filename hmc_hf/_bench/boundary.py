"""One hyper-connection boundary at DeepSeek-V4's width, forward and backward. It needs no model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection, DeepseekV4RMSNorm

from hmc_hf._bench.workloads import Work
from hmc_kernels import mhc_boundary

NAME = "boundary"
STOCK_SIDES = ("compiled", "eager")
HIDDEN, STREAMS = 4096, 4


class Boundary(nn.Module):
    """transformers' modules, and the post as its decoder layer computes it."""

    def __init__(self) -> None:
        super().__init__()
        self.mixer = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=HIDDEN, hc_mult=STREAMS))
        self.norm = DeepseekV4RMSNorm(HIDDEN)
        nn.init.normal_(self.mixer.fn, std=0.02)
        nn.init.zeros_(self.mixer.base)
        nn.init.ones_(self.mixer.scale)

    def forward(self, x: Tensor, comb: Tensor, y: Tensor, post: Tensor) -> tuple[Tensor, ...]:
        x = post.to(x.dtype)[..., None] * y[..., None, :] + comb.to(x.dtype).mT @ x
        post, comb, h = self.mixer(x)
        return x, post, comb, self.norm(h)

    def fused(self, backend: str) -> Callable[..., tuple[Any, ...]]:
        parameters = (self.mixer.fn, self.mixer.scale, self.mixer.base, self.norm.weight)

        def run(x: Tensor, comb: Tensor, y: Tensor, post: Tensor) -> tuple[Any, ...]:
            streams, _, *others = mhc_boundary(x, comb, y, post, *parameters, backend=backend)
            return streams, *others

        return run


def work(module: Boundary, run: Callable[..., tuple[Any, ...]], tokens: int, dtype: torch.dtype) -> Work:
    def draw(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.rand(1, tokens, *shape, dtype=dtype, device=module.mixer.fn.device)

    def operands() -> list[Tensor]:
        wide = torch.float32
        return [
            draw(dtype, STREAMS, HIDDEN),
            draw(wide, STREAMS, STREAMS),
            draw(dtype, HIDDEN),
            draw(wide, STREAMS),
        ]

    inputs = [tensor.requires_grad_() for tensor in operands()]
    grad_x, grad_comb, grad_out, grad_post = operands()

    def step() -> object:
        return torch.autograd.grad(
            run(*inputs), [*inputs, *module.parameters()], (grad_x, grad_post, grad_comb, grad_out)
        )

    # For each value of a stream: the projection, the post and the collapse, once forward and twice backward.
    products = len(module.mixer.fn) + (STREAMS + 1) + 1
    # Forward reads and writes the streams and a block's row. Backward reads three sets of streams and two
    # rows, and writes one of each.
    rows = 2 * (STREAMS + 1) + 4 * STREAMS + 3
    flop, moved = 6 * products * tokens * STREAMS * HIDDEN, rows * tokens * HIDDEN * dtype.itemsize
    return Work(step, tokens, lambda: run(*inputs)[0], flop=flop, bytes_moved=moved)
