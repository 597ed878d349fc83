"""`MegaMoeExperts`: dispatch, both products, SwiGLU and combine in one kernel, across ranks too."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hmc_kernels._ascend.recipes import unless
from hmc_kernels._multicore.check import drawn, fault_of
from hmc_kernels._multicore.library import Library, library_for
from hmc_kernels._ops.moe_checks import check_operands
from hmc_kernels._ops.moe_ffn import moe_ffn
from hmc_kernels._options import Activation
from hmc_kernels._reference.common import check_ids

NAME = "MegaMoeExperts"
_TOKENS, _HIDDEN, _WIDTH, _EXPERTS = 128, 256, 128, 4  # of the self-check, on each rank


@functools.cache
def _alone(world: Any) -> Any:
    """In a distributed run it insists on a group."""
    return dist.new_group([dist.get_rank()], use_local_synchronization=True)


@functools.cache
def _clamp(module: Any, limit: float | None) -> dict[str, Any]:
    """Each revision spells it in one of three ways. The latest still has the second's class, which raises."""
    if limit is None:
        return {}
    options = inspect.signature(module.MegaMoeExperts).parameters
    if "activation" in options and hasattr(module, "SwiGLUParameters"):
        return {"activation": module.SwiGLUParameters(clamp_limit=limit)}
    if "numerics_options" in options and "swiglu_limit" not in options:
        return {"numerics_options": module.MegaMoeNumericsOptions(swiglu_limit=limit)}
    return {"swiglu_limit": limit}


def _executor(
    build: Callable[..., Any], down: Tensor, top_k: int, group: Any, ranks: int, clamp: dict[str, Any]
) -> Any:
    sizes = {"hidden_size": down.shape[1], "intermediate_size": down.shape[2]}
    if group is None and dist.is_available() and dist.is_initialized():
        group = _alone(dist.group.WORLD)
    return build(**sizes, num_experts=ranks * len(down), top_k=top_k, ep_group=group, **clamp)


def _call(executor: Any, x: Tensor, indices: Tensor, weights: Tensor, stacks: Sequence[Tensor]) -> Tensor:
    as_stored = tuple(stack if stacks[0].is_contiguous() else stack.mT for stack in stacks)
    return executor(x.contiguous(), indices.int(), weights.float().contiguous(), expert_weights=as_stored)


def _check(library: Library, like: Tensor, activation: Activation, group: Any, ranks: int) -> str | None:
    """Two layers share the executor, as a model's do."""
    device, own = like.device, 0 if group is None else group.rank()
    mine, size = slice(own * _EXPERTS, (own + 1) * _EXPERTS), min(activation.limit or 1, 5)
    operands = drawn(
        torch.bfloat16,
        ((_TOKENS, _HIDDEN), 1),
        ((_TOKENS, 2), 1),
        ((ranks * _EXPERTS, 2 * _WIDTH, _HIDDEN), size * _HIDDEN**-0.5),
        ((ranks * _EXPERTS, _HIDDEN, _WIDTH), _WIDTH**-0.5 / size**2),
    )
    ids = drawn(torch.float32, ((_TOKENS, ranks * _EXPERTS), 1))[0].argsort(1)[:, :2]
    built = []

    def twice(layer: Callable[[Tensor], Tensor], x: Tensor) -> list[Tensor]:
        return [layer(x), layer(x.flip(0))]

    def theirs(x: Tensor, weights: Tensor, *stacks: Tensor) -> list[Tensor]:
        stacks = tuple(s if like.is_contiguous() else s.mT.contiguous().mT for s in stacks)
        clamp = _clamp(library.module, activation.limit)
        built.append(_executor(library.module.MegaMoeExperts, stacks[1], 2, group, ranks, clamp))
        return twice(lambda x: _call(built[0], x, ids.to(device), weights, stacks), x)

    def ours(x: Tensor, weights: Tensor, *stacks: Tensor) -> list[Tensor]:
        """All ranks send the same tokens, so an expert's gradient is that many times one rank's."""
        whole = [other.clone() for other in operands[2:]]
        for other, stack in zip(whole, stacks, strict=True):
            other[mine] = stack.detach() + ranks * (stack - stack.detach())
        return twice(
            lambda x: moe_ffn(x, ids, weights, *whole, activation=activation, backend="reference"), x
        )

    fault = fault_of(theirs, ours, [*operands[:2], *(stack[mine] for stack in operands[2:])], device)
    for executor in built:
        executor.close()
    if group is not None:
        faults: list[str | None] = [None] * ranks
        dist.all_gather_object(faults, fault, group=group)
        fault = next(filter(None, faults), None)
    return fault


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    stacks: Sequence[Any],
    plain: bool,
    activation: Activation,
    backend: str,
    group: Any = None,
) -> Tensor | None:
    """As `moe_ffn`. With a `group`, the stacks are this rank's share, and every rank must call.

    `plain` says that there is no bias, adapter, packed weight or MXFP8.
    """
    if (library := library_for(backend, x)) is None or (group is None and not len(x)):
        return None
    if not plain:
        library.decline(NAME, "it takes no bias, adapter, packed weight or MXFP8")
        return None
    ranks, (gate_up, down) = 1 if group is None else group.size(), stacks
    count, top_k = ranks * len(down), indices.shape[-1]
    dense = all(s.is_contiguous() for s in stacks) or all(s.mT.is_contiguous() for s in stacks)
    if reason := unless(
        (x.dtype == gate_up.dtype == down.dtype == torch.bfloat16, "it takes only bfloat16"),
        (activation == Activation(limit=activation.limit), "it has only SwiGLU, with or without a limit"),
        (dense, "it needs dense stacks that lie alike"),
        (0 < top_k <= count, "it gives a token no more slots than there are experts"),
    ):
        library.decline(NAME, reason)
        return None
    check_operands(x, indices, weights, gate_up, down, None, None, (None, None), activation)
    check_ids("expert id", indices, count, unused=True)

    def run() -> Tensor:
        build, clamp = functools.partial(library.build, NAME), _clamp(library.module, activation.limit)
        # It knows no unused slot, so those go to the last expert with a weight of 0.
        routes = indices.clamp(0, count - 1), weights.masked_fill(indices == count, 0)
        return _call(_executor(build, down, top_k, group, ranks, clamp), x, *routes, stacks)

    form = (activation, gate_up.is_contiguous(), group)
    return library.attempt(
        NAME,
        form,
        x.device,
        lambda: _check(library, gate_up, activation, group, ranks),
        run,
        group is not None,
    )
