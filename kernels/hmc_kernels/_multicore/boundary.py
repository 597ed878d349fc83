"""`MegaMhc`: the shifted boundary of hyper-connections."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._ascend.recipes import unless
from hmc_kernels._multicore.check import drawn, fault_of
from hmc_kernels._multicore.library import Library, library_for
from hmc_kernels._ops.mhc import check_streams, mhc_boundary
from hmc_kernels._ops.operator import needs_gradient
from hmc_kernels._options import Mixing
from hmc_kernels._streams import Inputs

NAME = "MegaMhc"
_FEWEST_TOKENS = 128  # its backward needs one for each vector core, and no chip has more than this
_HIDDEN = 128  # of the self-check


def _run(library: Library, inputs: Inputs, mixing: Mixing) -> Sequence[Tensor]:
    x, leading = inputs.x, inputs.x.shape[:-2]
    module = library.build(NAME, hidden_size=x.shape[-1], hc_eps=mixing.epsilon, norm_eps=mixing.norm_epsilon)
    parameters = {name: getattr(inputs, name).float() for name in ("phi", "alpha", "bias")}
    state = (inputs.y.to(x.dtype), x, *(mix.float() for mix in inputs[2:5]))
    flat = tuple(t.reshape(-1, *t.shape[len(leading) :]).contiguous() for t in state)
    results = torch.func.functional_call(module, parameters | {"norm_weight": inputs.gain.to(x.dtype)}, flat)
    return tuple(result.reshape(*leading, *result.shape[1:]) for result in results)


def _check(library: Library, mixing: Mixing, device: torch.device) -> str | None:
    tokens = _FEWEST_TOKENS
    mixes = ((tokens, 4), 1), ((tokens, 4), 1), ((tokens, 4, 4), 0.5)
    parameters = ((24, 4 * _HIDDEN), 0.05), ((3,), 1), ((24,), 1), ((_HIDDEN,), 1)
    streams = drawn(torch.bfloat16, ((tokens, 4, _HIDDEN), 1), ((tokens, _HIDDEN), 1))

    def ours(
        x: Tensor, y: Tensor, pre: Tensor, post: Tensor, comb: Tensor, *rest: Tensor
    ) -> Sequence[Tensor]:
        return mhc_boundary(x, comb, y, post, *rest, pre=pre, mixing=mixing, backend="reference")  # type: ignore

    operands = [*streams, *drawn(torch.float32, *mixes, *parameters)]
    return fault_of(lambda *leaves: _run(library, Inputs(*leaves), mixing), ours, operands, device)


def boundary(inputs: Inputs, mixing: Mixing, backend: str) -> Any:
    """As `mhc_boundary`, or None."""
    x = inputs.x
    if inputs.last_pre is None or (library := library_for(backend, x)) is None or x.ndim < 2 or not x.numel():
        return None
    check_streams(inputs, (3,), posts=True)
    *_, n, hidden = x.shape
    enough = x.shape[:-2].numel() >= _FEWEST_TOKENS or not needs_gradient(*inputs)
    its_own = Mixing(epsilon=mixing.epsilon, norm_epsilon=mixing.norm_epsilon)
    if reason := unless(
        (x.dtype == torch.bfloat16, "it takes only bfloat16"),
        (
            n == 4 and hidden % 128 == 0 and hidden <= 5760,
            "it takes 4 streams of 128 to 5760, in steps of 128",
        ),
        (mixing == its_own, "it has 20 iterations, no clamp and one form of the post mix"),
        (enough, f"it trains on at least {_FEWEST_TOKENS} tokens"),
    ):
        library.decline(NAME, reason)
        return None
    if inputs.last_comb is None:
        identity = torch.eye(n, dtype=torch.float32, device=x.device)
        inputs = inputs._replace(last_comb=identity.expand(*x.shape[:-1], n))
    return library.attempt(
        NAME,
        mixing,
        x.device,
        lambda: _check(library, mixing, x.device),
        lambda: _run(library, inputs, mixing),
    )
