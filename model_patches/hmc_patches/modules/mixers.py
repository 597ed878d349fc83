"""A hyper-connection by itself, or the final collapse."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hmc_kernels import Mixing, mhc_collapse, mhc_pre
from hmc_patches.core import probe
from hmc_patches.core.children import kernel_unsupported_reason
from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.forwards import parameters_of
from hmc_patches.core.state import Forward, Patch, Probed, make, needs_stock, require_readable, warn_stock
from hmc_patches.core.swap import stock_class
from hmc_patches.families.architectures import MIXERS
from hmc_patches.families.specs import resolve

PROBE_HIDDEN = 6


def parameters(module: nn.Module, patch: Patch[str]) -> list[Tensor]:
    """phi, alpha and bias."""
    return [getattr(module, name) for name in MIXERS[patch.detail].parameters]


def mixing(module: Any, patch: Patch[str], round_before_gain: bool = False) -> Mixing:
    switches = resolve(MIXERS[patch.detail].mixing, module)
    return make(
        Mixing,
        norm_epsilon=module.input_norm.variance_epsilon,
        round_before_gain=round_before_gain,
        **switches,
    )


def unsupported_reason(module: nn.Module, patch: Patch[str]) -> str | None:
    return kernel_unsupported_reason(module, MIXERS[patch.detail].parameters, parameters(module, patch))


def _run(module: nn.Module, patch: Patch[str], x: Tensor) -> Tensor | tuple[Tensor, ...]:
    phi, alpha, bias = parameters(module, patch)
    options: dict[str, Any] = {"mixing": mixing(module, patch), "backend": patch.backend}
    if len(alpha) == 1:
        return mhc_collapse(x, phi, alpha, bias, **options)
    h, post, comb = mhc_pre(x, phi, alpha, bias, **options)
    return (post, h) if comb is None else (post, comb, h)


def build(stock: ModuleClass, patch: Patch[str]) -> Forward:
    (name,) = parameters_of(stock.forward)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if reason := unsupported_reason(self, patch):
            warn_stock(self, reason)
        elif len(args) + len(kwargs) == 1 and (args or name in kwargs) and not needs_stock():
            return _run(self, patch, args[0] if args else kwargs[name])
        return stock.forward(self, *args, **kwargs)

    return forward


def randomized(module: Any) -> Any:
    def draw(name: str, tensor: Tensor) -> Tensor:
        return probe.draw_like(
            name, torch.empty(len(tensor), module.hc_mult * PROBE_HIDDEN) if tensor.ndim > 1 else tensor
        )

    return probe.randomized(module, draw)


def probe_streams(module: Any) -> Tensor:
    """Tokens down to a size at which the norm's epsilon shows."""
    sizes = torch.logspace(-3.5, 0.5, 5, dtype=torch.float32)[:, None, None]
    return probe.random(2, 5, module.hc_mult, PROBE_HIDDEN, scale=sizes)


def _probe(module: nn.Module, name: str) -> None:
    small, x = randomized(module), probe_streams(module)

    def listed(found: Tensor | tuple[Tensor, ...]) -> Sequence[Tensor]:
        return found if isinstance(found, tuple) else [found]

    probe.compare(
        small, lambda: listed(small.forward(x)), lambda: listed(_run(small, Patch("reference", name), x)), [x]
    )


def plan(module: nn.Module, backend: str, probed: Probed) -> Patch[str]:
    stock = stock_class(module)
    patch = Patch(backend, stock.__name__)  # kept, because a parametrization renames the class
    if len(parameters_of(stock.forward)) != 1:
        raise probe.changed("its forward takes more than the streams")
    require_readable(module.named_parameters())
    with probe.probing():
        key = (stock, module.hc_mult, mixing(module, patch))
    probe.once(probed, key, _probe, module, patch.detail)
    return patch
