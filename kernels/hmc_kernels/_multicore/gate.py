"""`MegaGate`, which has the sqrt-softplus score that torch_npu's gate lacks."""

import dataclasses

import torch
from torch import Tensor

from hmc_kernels._ascend.recipes import unless
from hmc_kernels._multicore.check import drawn, fault_of
from hmc_kernels._multicore.library import Library, library_for
from hmc_kernels._ops.route import route
from hmc_kernels._options import Routing

NAME = "MegaGate"


def _run(library: Library, logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """It projects too. It gets the identity for that, so the logits stay the model's own."""
    experts = logits.shape[1]
    sizes = {"hidden_size": experts, "num_experts": experts, "top_k": routing.top_k}
    module = library.build(NAME, **sizes, scoring_func=routing.score, routed_scaling_factor=routing.scale)
    parameters = {"weight": torch.eye(experts, dtype=torch.float32, device=logits.device), "bias": bias}
    _, weights, indices = torch.func.functional_call(module, parameters, (logits.float()[None],))
    choice = torch.nn.functional.softplus(logits.detach().float().gather(1, indices)).sqrt() + bias[indices]
    best_first = choice.argsort(dim=1, descending=True)
    return weights.gather(1, best_first), indices.gather(1, best_first)


def _check(library: Library, experts: int, routing: Routing, device: torch.device) -> str | None:
    logits, bias = drawn(torch.float32, ((64, experts), 1), ((experts,), 0.1))

    def by_expert(weights: Tensor, indices: Tensor) -> list[Tensor]:
        return [weights.new_zeros(logits.shape).scatter_add(1, indices, weights)]

    return fault_of(
        lambda logits: by_expert(*_run(library, logits, bias.to(device), routing)),
        lambda logits: by_expert(*route(logits, routing, bias=bias, backend="reference")),
        [logits],
        device,
    )


def gate(
    logits: Tensor, bias: Tensor | None, routing: Routing, dtype: torch.dtype, backend: str
) -> tuple[Tensor, Tensor] | None:
    """As `route`, except that it never rounds its scores, so a near tie may fall the other way."""
    if (
        routing.score != "sqrtsoftplus"
        or (library := library_for(backend, logits)) is None
        or not len(logits)
    ):
        return None
    experts, device = logits.shape[1], logits.device
    its_own = Routing(top_k=routing.top_k, score=routing.score, scale=routing.scale)
    if reason := unless(
        (1 < routing.top_k <= experts, "it does not normalise the weight of a single expert"),
        (
            dataclasses.replace(routing, round_scores=False) == its_own,
            "it has no groups and one normalisation",
        ),
    ):
        library.decline(NAME, reason)
        return None
    steering = logits.new_zeros(experts, dtype=torch.float32) if bias is None else bias.detach().float()
    result = library.attempt(
        NAME,
        (experts, its_own),
        device,
        lambda: _check(library, experts, its_own, device),
        lambda: _run(library, logits, steering, its_own),
    )
    return result and (result[0].to(dtype), result[1])
