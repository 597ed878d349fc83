"""A hyper-connection by itself, or the final collapse."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hmc_kernels import Mixing, mhc_collapse, mhc_pre
from hmc_patches.core import probe
from hmc_patches.core.children import kernel_obstacle
from hmc_patches.core.forwards import parameters_of
from hmc_patches.core.state import Patch, UnsupportedError, make, needs_stock, unreadable, warn_stock
from hmc_patches.core.swap import stock_class
from hmc_patches.families.architectures import MIXERS
from hmc_patches.families.specs import resolve

PROBE_HIDDEN = 6


def parameters(module: nn.Module, patch: Patch) -> list[Tensor]:
    """phi, alpha and bias."""
    return [getattr(module, name) for name in MIXERS[patch.detail].parameters]


def mixing(module: Any, patch: Patch, round_before_gain: bool = False) -> Mixing:
    switches = resolve(MIXERS[patch.detail].mixing, module)
    return make(
        Mixing,
        norm_epsilon=module.input_norm.variance_epsilon,
        round_before_gain=round_before_gain,
        **switches,
    )


def obstacle(module: nn.Module, patch: Patch) -> str | None:
    return kernel_obstacle(module, MIXERS[patch.detail].parameters, parameters(module, patch))


def _run(module: nn.Module, patch: Patch, x: Tensor) -> Any:
    phi, alpha, bias = parameters(module, patch)
    options: dict[str, Any] = {"mixing": mixing(module, patch), "backend": patch.backend}
    if len(alpha) == 1:
        return mhc_collapse(x, phi, alpha, bias, **options)
    h, post, comb = mhc_pre(x, phi, alpha, bias, **options)
    return (post, h) if comb is None else (post, comb, h)


def build(stock: Any, patch: Patch) -> Callable[..., Any]:
    (name,) = parameters_of(stock.forward)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if reason := obstacle(self, patch):
            warn_stock(self, reason)
        elif len(args) + len(kwargs) == 1 and (args or name in kwargs) and not needs_stock():
            return _run(self, patch, args[0] if args else kwargs[name])
        return stock.forward(self, *args, **kwargs)

    return forward


def stand_in(module: Any) -> Any:
    def draw(name: str, tensor: Tensor) -> Tensor:
        return probe.draw_like(
            name, torch.empty(len(tensor), module.hc_mult * PROBE_HIDDEN) if tensor.ndim > 1 else tensor
        )

    return probe.stand_in(module, draw)


def probe_streams(module: Any) -> Tensor:
    """Tokens down to a size at which the norm's epsilon shows."""
    sizes = torch.logspace(-3.5, 0.5, 5, dtype=torch.float32)[:, None, None]
    return probe.random(2, 5, module.hc_mult, PROBE_HIDDEN, scale=sizes)


def plan(module: Any, backend: str, probed: dict[Any, Any]) -> Patch:
    stock = stock_class(module)
    patch = Patch(backend, stock.__name__)  # kept, because a parametrization renames the class
    with probe.probing():
        if len(parameters_of(stock.forward)) != 1:
            raise UnsupportedError(f"with {probe.version()} its forward takes more than the streams")
        for item in module.named_parameters():
            if reason := unreadable(*item):
                raise UnsupportedError(reason)
        key = (stock, module.hc_mult, mixing(module, patch))
        if key not in probed:
            small, x = stand_in(module), probe_streams(module)

            def results(forward: Callable[[Tensor], Any]) -> Callable[[], Any]:
                return lambda: found if isinstance(found := forward(x), tuple) else [found]

            ours = results(lambda x: _run(small, Patch("reference", patch.detail), x))
            probe.compare(small, results(small.forward), ours, [x])
            probed[key] = True
    return patch
