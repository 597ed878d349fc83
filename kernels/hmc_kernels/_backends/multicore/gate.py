"""`MegaGate`, which has the sqrt-softplus score that torch_npu's gate lacks."""

import functools
import inspect
from dataclasses import replace

import torch
from torch import Tensor

from hmc_kernels._backends.ascend.common import unless
from hmc_kernels._backends.multicore.check import fault_of
from hmc_kernels._backends.multicore.library import Library, library_for
from hmc_kernels._core.draw import Draw
from hmc_kernels._ops.route import Route, Routes
from hmc_kernels._options import Routing

NAME = "MegaGate"
_TOKENS = 64  # of the self-check


def _run(library: Library, call: Route) -> Routes:
    """It projects too. It gets the identity for that, so the logits stay the model's own."""
    logits, routing, mask, experts = call.logits.float(), call.routing, call.vision_mask, call.logits.shape[1]
    bias = logits.new_zeros(experts) if call.bias is None else call.bias.detach().float()
    settings = {"hidden_size": experts, "num_experts": experts, "top_k": routing.top_k}
    parameters = {"weight": torch.eye(experts, dtype=torch.float32, device=logits.device), "bias": bias}
    keywords, by_token = {}, bias.expand_as(logits)
    if call.vision_bias is not None and mask is not None:
        settings["vision_enabled"], parameters["bias_vl"] = True, call.vision_bias.detach().float()
        keywords["image_mask"] = mask[None].contiguous()
        by_token = parameters["bias_vl"].where(mask[:, None], bias)
    scale = 1.0 if routing.top_k == 1 else routing.scale
    module = library.build(NAME, **settings, scoring_func=routing.score, routed_scaling_factor=scale)
    _, weights, indices = torch.func.functional_call(module, parameters, (logits[None],), keywords)
    if routing.top_k == 1:  # it leaves one expert's weight unnormalised
        weights = weights / (weights + routing.epsilon) if routing.normalize else weights
        return Routes(weights=(routing.scale * weights).to(call.dtype), indices=indices)
    scores = torch.nn.functional.softplus(logits.detach().gather(1, indices)).sqrt()
    best_first = (scores + by_token.gather(1, indices)).argsort(dim=1, descending=True)
    return Routes(weights=weights.gather(1, best_first).to(call.dtype), indices=indices.gather(1, best_first))


@functools.cache
def _takes_a_mask(library: Library) -> bool:
    try:
        return "vision_enabled" in inspect.signature(library.module.MegaGate).parameters
    except (AttributeError, ImportError):  # it loads its modules at first use
        return False


def _check(library: Library, call: Route, vision: bool) -> str | None:
    draw, wide, experts = Draw(), call.logits.new_empty(0, dtype=torch.float32), call.logits.shape[1]
    sample = Route(
        logits=draw.like(wide, _TOKENS, experts),
        bias=draw.like(wide, experts, size=0.1),
        vision_bias=draw.like(wide, experts, size=0.5) if vision else None,
        vision_mask=draw.like(call.vision_mask, _TOKENS) if vision else None,
        dtype=torch.float32,
        routing=call.routing,
    )

    def by_expert(out: Routes) -> list[Tensor]:
        return [out.weights.new_zeros(_TOKENS, experts).scatter_add(1, out.indices, out.weights)]

    return fault_of(
        lambda own: by_expert(_run(library, own)),
        lambda own: by_expert(own.apply("reference")),
        sample,
        wide.device,
    )


def gate(call: Route, backend: str) -> Routes | None:
    """As `call.apply`, except that it never rounds its scores, so a near tie may fall the other way."""
    logits, routing = call.logits, call.routing
    if (library := library_for(backend, logits)) is None:
        return None
    call.check()
    if routing.score != "sqrtsoftplus" or call.hash_table is not None or not len(logits):
        return None
    vision = call.vision_bias is not None and call.vision_mask is not None
    normalize = routing.normalize or routing.top_k > 1
    its_own = Routing(top_k=routing.top_k, score=routing.score, scale=routing.scale, normalize=normalize)
    if reason := unless(
        (replace(routing, round_scores=False) == its_own, "it has no groups and one normalisation"),
        (not vision or _takes_a_mask(library), "this revision takes no vision mask"),
    ):
        library.decline(NAME, reason)
        return None
    call, key = replace(call, routing=its_own), (logits.shape[1], vision, its_own)
    return library.attempt(
        NAME, key, logits.device, lambda: _check(library, call, vision), lambda: _run(library, call)
    )
