"""`MegaMhc`: the shifted boundary of hyper-connections."""

import torch
from torch import Tensor

from hmc_kernels._backends.ascend.common import unless
from hmc_kernels._backends.multicore.check import fault_of
from hmc_kernels._backends.multicore.library import Library, library_for
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.operator import needs_gradient
from hmc_kernels._core.records import map_tensors, tensors_in
from hmc_kernels._ops.mhc import Mhc, MhcOutputs
from hmc_kernels._options import Mixing

NAME = "MegaMhc"
_FEWEST_TOKENS = 128  # its backward needs one for each vector core, and no chip has more than this
_HIDDEN = 128  # of the self-check


def _run(library: Library, call: Mhc) -> MhcOutputs:
    assert call.phi is not None and call.alpha is not None and call.bias is not None and call.gain is not None
    x, mixing, comb = call.x, call.mixing, call.last_comb
    if comb is None:
        comb = torch.eye(4, dtype=torch.float32, device=x.device).expand(len(x), -1, -1)
    module = library.build(NAME, hidden_size=x.shape[-1], hc_eps=mixing.epsilon, norm_eps=mixing.norm_epsilon)
    parameters = {"phi": call.phi, "alpha": call.alpha, "bias": call.bias}
    parameters["norm_weight"] = call.gain.to(x.dtype)
    state = map_tensors(Tensor.contiguous, (call.y, x, call.last_pre, call.last_post, comb))
    x_out, pre, post, comb, out = torch.func.functional_call(module, parameters, state)
    return MhcOutputs(x_out=x_out, pre=pre, post=post, comb=comb, out=out)


def _check(library: Library, call: Mhc) -> str | None:
    draw, tokens, wide = Draw(), _FEWEST_TOKENS, call.last_pre
    sample = draw.record(
        call,
        tokens,
        x=draw.like(call.x, tokens, 4, _HIDDEN),
        y=draw.like(call.y, tokens, _HIDDEN),
        last_comb=draw.like(wide, tokens, 4, 4, size=0.5),
        phi=draw.like(wide, 24, 4 * _HIDDEN, size=0.05),
        gain=draw.like(wide, _HIDDEN),
    )

    def trained(out: MhcOutputs) -> list[Tensor]:
        return list(tensors_in((out.x_out, out.pre, out.post, out.comb, out.out)))

    return fault_of(
        lambda own: trained(_run(library, own)),
        lambda own: trained(own.apply("reference")),
        sample,
        call.x.device,
    )


def boundary(call: Mhc, backend: str) -> MhcOutputs | None:
    """As `call.mix` for a whole boundary, so with any leading axes. It gives no `cache`."""
    x, mixing = call.x, call.mixing
    if call.last_pre is None or (library := library_for(backend, x)) is None or not x.numel():
        return None
    call.check_form((3, 2), posts=True)
    *leading, n, hidden = x.shape
    enough = x.shape[:-2].numel() >= _FEWEST_TOKENS or not needs_gradient(*tensors_in(call))
    its_own = Mixing(epsilon=mixing.epsilon, norm_epsilon=mixing.norm_epsilon)
    whole = call.gain is not None and call.alpha is not None and len(call.alpha) == 3
    if reason := unless(
        (x.dtype == torch.bfloat16, "it takes only bfloat16"),
        (n == 4 and hidden in range(128, 5761, 128), "it takes 4 streams of 128 to 5760, in steps of 128"),
        (whole, "it always has a comb and a norm"),
        (mixing == its_own, "it has 20 iterations, no clamp and one form of the post mix"),
        (enough, f"it trains on at least {_FEWEST_TOKENS} tokens"),
    ):
        library.decline(NAME, reason)
        return None
    flat = call.flattened()
    out = library.attempt(NAME, mixing, x.device, lambda: _check(library, flat), lambda: _run(library, flat))
    return map_tensors(lambda t: t.reshape(*leading, *t.shape[1:]), out)
