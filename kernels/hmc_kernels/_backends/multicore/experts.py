"""`MegaMoeExperts`: dispatch, both products, SwiGLU and combine in one kernel, across ranks too."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from hmc_kernels._backends.ascend.common import unless
from hmc_kernels._backends.multicore.check import fault_of
from hmc_kernels._backends.multicore.library import Library, library_for
from hmc_kernels._core.draw import Draw
from hmc_kernels._ops.moe_ffn import MoeFfn
from hmc_kernels._options import Activation
from hmc_kernels._reference.common import check_ids

if TYPE_CHECKING:  # a build of torch may have no distributed package
    from torch.distributed import ProcessGroup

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


def _stacks(call: MoeFfn) -> list[Tensor]:
    return [stack for stack in (call.gate_up, call.down) if isinstance(stack, Tensor)]


def _ranks(group: "ProcessGroup | None") -> int:
    return 1 if group is None else group.size()


def _settings(library: Library, call: MoeFfn, group: "ProcessGroup | None") -> dict[str, Any]:
    local, hidden, width = call.down.shape
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_experts": _ranks(group) * local}
    if group is None and dist.is_available() and dist.is_initialized():
        group = _alone(dist.group.WORLD)
    clamp = _clamp(library.module, call.activation.limit)
    return {**sizes, "top_k": call.indices.shape[1], "ep_group": group, **clamp}


def _run(executor: Callable[..., Tensor], call: MoeFfn) -> Tensor:
    stacks = _stacks(call)
    as_stored = tuple(stack if stacks[0].is_contiguous() else stack.mT for stack in stacks)
    weights = call.weights.float().contiguous()
    return executor(call.x.contiguous(), call.indices.int(), weights, expert_weights=as_stored)


def _check(library: Library, call: MoeFfn, group: "ProcessGroup | None") -> str | None:
    """Every rank draws the same values. Two layers share the executor, as a model's do."""
    draw, ranks, rank = Draw(), _ranks(group), 0 if group is None else group.rank()
    mine, size = slice(rank * _EXPERTS, (rank + 1) * _EXPERTS), min(call.activation.limit or 1, 5)
    whole = replace(
        call,
        x=draw.like(call.x, _TOKENS, _HIDDEN),
        indices=draw.like(call.x, _TOKENS, ranks * _EXPERTS).argsort(dim=1, stable=True)[:, :2],
        weights=draw.like(call.x, _TOKENS, 2),
        gate_up=draw.like(call.gate_up, ranks * _EXPERTS, 2 * _WIDTH, _HIDDEN, size=size * _HIDDEN**-0.5),
        down=draw.like(call.down, ranks * _EXPERTS, _HIDDEN, _WIDTH, size=_WIDTH**-0.5 / size**2),
    )
    built = []

    def layers(own: MoeFfn) -> tuple[MoeFfn, MoeFfn]:
        return own, replace(own, x=own.x.flip(0))

    def theirs(own: MoeFfn) -> list[Tensor]:
        built.append(library.module.MegaMoeExperts(**_settings(library, own, group)))
        return [_run(built[0], layer) for layer in layers(own)]

    def ours(own: MoeFfn) -> list[Tensor]:
        """All ranks send the same tokens, so an expert's gradient is that many times one rank's."""
        gate_up, down = (stack.clone() for stack in _stacks(whole))
        gate_up[mine], down[mine] = (s.detach() + ranks * (s - s.detach()) for s in _stacks(own))
        return [layer.apply("reference").y for layer in layers(replace(own, gate_up=gate_up, down=down))]

    sample = replace(whole, gate_up=whole.gate_up[mine], down=whole.down[mine])
    fault = fault_of(theirs, ours, sample, call.x.device)
    for executor in built:
        executor.close()
    if group is not None:
        faults: list[str | None] = [None] * ranks
        dist.all_gather_object(faults, fault, group=group)
        fault = next(filter(None, faults), None)
    return fault


def experts(call: MoeFfn, backend: str, group: "ProcessGroup | None" = None) -> Tensor | None:
    """As `call.apply(backend).y`.

    With a `group`, the stacks are this rank's share, the ids count all experts, and every rank must call.
    """
    if (library := library_for(backend, call.x)) is None or (group is None and not len(call.x)):
        return None
    call.check()
    stacks, activation, count = _stacks(call), call.activation, _ranks(group) * call.down.shape[0]
    extras = call.gate_up_bias, call.down_bias, call.gate_up_adapter, call.down_adapter
    plain = len(stacks) == 2 and not call.mxfp8 and all(extra is None for extra in extras)
    dense = all(s.is_contiguous() for s in stacks) or all(s.mT.is_contiguous() for s in stacks)
    if reason := unless(
        (plain, "it takes no bias, adapter, quantized weight or MXFP8"),
        (all(t.dtype == torch.bfloat16 for t in (call.x, *stacks)), "it takes only bfloat16"),
        (activation == Activation(limit=activation.limit), "it has only SwiGLU, with or without a limit"),
        (dense, "it needs dense stacks with strides in the same order"),
        (call.indices.shape[1] <= count, "it gives a token no more slots than there are experts"),
    ):
        library.decline(NAME, reason)
        return None
    check_ids("expert id", call.indices, count, unused=True)

    def run() -> Tensor:
        # It knows no unused slot, so those go to the last expert with a weight of 0.
        indices = call.indices.clamp(0, count - 1)
        weights = call.weights.masked_fill(call.indices == count, 0)
        executor = library.build(NAME, **_settings(library, call, group))
        return _run(executor, replace(call, indices=indices, weights=weights))

    key = (activation, stacks[0].is_contiguous(), group)
    return library.attempt(
        NAME, key, call.x.device, lambda: _check(library, call, group), run, group is not None
    )
