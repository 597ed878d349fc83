"""`MegaGate`, which has the sqrt-softplus score that torch_npu's gate lacks."""

import dataclasses
import functools
import inspect
from typing import NamedTuple

import torch
from torch import Tensor

from hmc_kernels._ascend.recipes import unless
from hmc_kernels._multicore.check import drawn, fault_of
from hmc_kernels._multicore.library import Library, library_for
from hmc_kernels._ops.route import route
from hmc_kernels._options import Routing

NAME = "MegaGate"
_TOKENS = 64  # of the self-check


class _Steering(NamedTuple):
    """As `route` takes them."""

    bias: Tensor
    vision_bias: Tensor | None = None
    vision_mask: Tensor | None = None


def _run(library: Library, logits: Tensor, steering: _Steering, routing: Routing) -> tuple[Tensor, Tensor]:
    """It projects too. It gets the identity for that, so the logits stay the model's own."""
    (bias, vision_bias, mask), experts, single = steering, logits.shape[1], routing.top_k == 1
    settings = {"hidden_size": experts, "num_experts": experts, "top_k": routing.top_k}
    parameters = {"weight": torch.eye(experts, dtype=torch.float32, device=logits.device), "bias": bias}
    keywords, by_token = {}, bias.expand_as(logits)
    if vision_bias is not None and mask is not None:
        settings["vision_enabled"], parameters["bias_vl"] = True, vision_bias
        keywords["image_mask"], by_token = mask[None].contiguous(), vision_bias.where(mask[:, None], bias)
    scale = 1.0 if single else routing.scale
    module = library.build(NAME, **settings, scoring_func=routing.score, routed_scaling_factor=scale)
    _, weights, indices = torch.func.functional_call(module, parameters, (logits.float()[None],), keywords)
    if single:  # it leaves one expert's weight unnormalised
        return routing.scale * (
            weights / (weights + routing.epsilon) if routing.normalize else weights
        ), indices
    scores = torch.nn.functional.softplus(logits.detach().float().gather(1, indices)).sqrt()
    best_first = (scores + by_token.gather(1, indices)).argsort(dim=1, descending=True)
    return weights.gather(1, best_first), indices.gather(1, best_first)


@functools.cache
def _takes_a_mask(library: Library) -> bool:
    try:
        return "vision_enabled" in inspect.signature(library.module.MegaGate).parameters
    except (AttributeError, ImportError):  # it loads its modules at first use
        return False


def _check(
    library: Library, experts: int, vision: bool, routing: Routing, device: torch.device
) -> str | None:
    logits, *biases = drawn(torch.float32, ((_TOKENS, experts), 1), ((experts,), 0.1), ((experts,), 0.5))
    given = (*biases, torch.arange(_TOKENS, device="cpu") % 3 == 0) if vision else biases[:1]
    on_device = _Steering(*(tensor.to(device) for tensor in given))

    def by_expert(weights: Tensor, indices: Tensor) -> list[Tensor]:
        return [weights.new_zeros(logits.shape).scatter_add(1, indices, weights)]

    return fault_of(
        lambda logits: by_expert(*_run(library, logits, on_device, routing)),
        lambda logits: by_expert(*route(logits, routing, **_Steering(*given)._asdict(), backend="reference")),
        [logits],
        device,
    )


def gate(
    logits: Tensor,
    bias: Tensor | None,
    routing: Routing,
    dtype: torch.dtype,
    backend: str,
    vision_bias: Tensor | None = None,
    vision_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor] | None:
    """As `route`, except that it never rounds its scores, so a near tie may fall the other way."""
    if (
        routing.score != "sqrtsoftplus"
        or (library := library_for(backend, logits)) is None
        or not len(logits)
    ):
        return None
    experts, device, vision = logits.shape[1], logits.device, vision_mask is not None
    steering = _Steering(
        logits.new_zeros(experts, dtype=torch.float32) if bias is None else bias.detach().float()
    )
    if vision_mask is not None:
        fits = (vision_mask.shape, vision_mask.dtype, vision_mask.device) == (
            logits.shape[:1],
            torch.bool,
            device,
        )
        if vision_bias is None or not fits:  # `route` knows what to make of that
            return None
        steering = _Steering(steering.bias, vision_bias.detach().float(), vision_mask)
    normalize = routing.normalize or routing.top_k > 1
    its_own = Routing(top_k=routing.top_k, score=routing.score, scale=routing.scale, normalize=normalize)
    if reason := unless(
        (routing.top_k <= experts, "it gives a token no more slots than there are experts"),
        (
            dataclasses.replace(routing, round_scores=False) == its_own,
            "it has no groups and one normalisation",
        ),
        (not vision or _takes_a_mask(library), "this revision takes no vision mask"),
    ):
        library.decline(NAME, reason)
        return None
    result = library.attempt(
        NAME,
        (experts, vision, its_own),
        device,
        lambda: _check(library, experts, vision, its_own, device),
        lambda: _run(library, logits, steering, its_own),
    )
    return result and (result[0].to(dtype), result[1])
