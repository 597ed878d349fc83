"""All-to-all expert parallelism whose transfers overlap the experts' products.

A rank's experts are cut into stages. Every stage's rows are sent at once, each stage runs when its rows have
come, and its results travel back while the next one runs. Autograd visits the steps in the opposite order, so
backward overlaps in the same way. As in transformers' own form, a row is one (token, expert) pair, and the
rank that owns the token applies the routing weight.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.distributed.expert_parallel import AllToAllEP

from hmc_kernels._interface import CommSpan, argsort_ids, session
from hmc_patches.core.state import warn
from hmc_patches.modules import expert_calls

IMPLEMENTATION = "hmc_hf"
#: With S stages, all but 1/S of the traffic can hide. More stages make more and smaller messages.
STAGES = 4


def _span(
    group: dist.ProcessGroup, like: Tensor, name: str, backward: bool = False, stage: int = 0
) -> CommSpan | None:
    """Only while a profile is recorded. Gradients of the outputs travel as the inputs did, and so on."""
    if session.active is None:
        return None
    if backward:
        name = "dispatch_grad" if name == "combine" else "combine_grad"
    return CommSpan(session.active.timeline, like.device, str(dist.get_backend(group)), name, backward, stage)


class Transfer:
    """One all-to-all, and in backward its opposite. `start` and `finish` swap roles between the passes.

    A profile shows it under `name`, on the track of its `stage`.
    """

    def __init__(
        self, group: dist.ProcessGroup, sent: list[int], received: list[int], name: str, stage: int
    ) -> None:
        self._group, self._sizes, self._name, self._stage = group, (sent, received), name, stage
        self._pending: Any = None

    def launch(self, rows: Tensor, backward: bool) -> None:
        sent, received = self._sizes[::-1] if backward else self._sizes
        rows, out = rows.detach().contiguous(), rows.new_empty(sum(received), rows.shape[1])
        span = _span(self._group, rows, self._name, backward, self._stage)
        work = dist.all_to_all_single(out, rows, received, sent, self._group, async_op=True)
        if span:
            span.launched()
        self._pending = work, out, span

    def wait(self) -> Tensor:
        (work, out, span), self._pending = self._pending, None
        if span:
            span.waiting()
        work.wait()
        if span:
            crossing = sum(sum(sizes) - sizes[self._group.rank()] for sizes in self._sizes)
            span.arrived(crossing * out.shape[1] * out.element_size())
        return out

    def start(self, rows: Tensor) -> Tensor:
        """Returns a ticket for `finish`, which ties the two together in autograd's graph."""
        return _Start.apply(rows, self)

    def finish(self, ticket: Tensor) -> Tensor:
        return _Finish.apply(ticket, self)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, transfer: Transfer) -> Tensor:
        ctx.transfer = transfer
        transfer.launch(rows, backward=False)
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.wait(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, transfer: Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.transfer.launch(grad, backward=True)
        return grad.new_empty(0), None


def _sum_by_token(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """Rounded once. `places` [T, K] says where each of a token's rows is."""
    total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.promote_types(rows.dtype, torch.float32))
    for slot, place in enumerate(places.unbind(1)):
        part = rows.index_select(0, place).to(total.dtype)
        total.add_(part) if weights is None else total.addcmul_(part, weights[:, slot, None].to(total.dtype))
    return total.to(rows.dtype)


class _Spread(torch.autograd.Function):
    """Copies each token into its rows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.places = places
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _sum_by_token(grad, ctx.places, None), None, None


class _Combine(torch.autograd.Function):
    """Sums each token's rows under its routing weights."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, places)
        return _sum_by_token(rows, places, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weights, places = ctx.saved_tensors
        grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
        grad_rows, grad_weights = torch.empty_like(rows), torch.empty_like(weights)
        for slot, place in enumerate(places.unbind(1)):
            grad_rows.index_copy_(0, place, (grad * weights[:, slot, None]).to(rows.dtype))
            grad_weights[:, slot] = rows.index_select(0, place).to(grad.dtype).mul(grad).sum(1)
        return grad_rows, grad_weights, None


class Overlapped(AllToAllEP):
    def __init__(self, module: Any, ep_mesh: Any, tp_mesh: Any) -> None:
        super().__init__(module, ep_mesh, tp_mesh)
        self._module, count = module, self.num_local_experts
        stages = min(STAGES, count)
        self._sizes = [(count + stage) // stages for stage in range(stages)]

    def __call__(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        stages = expert_calls.in_stages(self._module, self._sizes)
        if self.tp_mesh.size() > 1:
            stages = "they share their tokens under tensor parallelism"
        if isinstance(stages, str):
            warn(f"the transfers of {type(self._module).__name__} do not overlap its products: {stages}")
            session.note(f"Transfers that are transformers' own count as time outside the kernels: {stages}.")
            return super().__call__(x, indices, weights)

        group, ranks, count = self.ep_mesh.get_group(), self.ep_mesh.size(), self.num_local_experts
        if (y := expert_calls.across_ranks(self._module, group, x, indices, weights)) is not None:
            return y
        ids = indices.flatten().long()
        sent = ids.new_zeros(ranks * count).scatter_add_(0, ids, torch.ones_like(ids)).view(ranks, count)
        span = _span(group, sent, "counts")
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        if span:
            span.arrived(2 * (ranks - 1) * sent[0].nbytes)
        # Rows are sent by stage, then by rank, then by expert.
        stage_of = ids.new_tensor([stage for stage, size in enumerate(self._sizes) for _ in range(size)])
        order = argsort_ids(stage_of[ids % count] * ranks * count + ids)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
        places = places.view(indices.shape)
        # The layer's one wait for the device.
        counts = torch.stack((sent, received)).cpu().split(self._sizes, 2)
        sizes = [part.sum(2).tolist() for part in counts]

        rows = _Spread.apply(x, order // indices.shape[1], places).split([sum(out) for out, _ in sizes])
        there = [Transfer(group, out, into, "dispatch", stage) for stage, (out, into) in enumerate(sizes)]
        back = [Transfer(group, into, out, "combine", stage) for stage, (out, into) in enumerate(sizes)]
        coming = [transfer.start(part) for transfer, part in zip(there, rows, strict=True)]
        going = []
        for stage, run in enumerate(stages):
            experts = torch.arange(self._sizes[stage]).repeat(ranks)
            local = experts.repeat_interleave(counts[stage][1].flatten()).to(x.device)[:, None]
            outputs = run(there[stage].finish(coming[stage]), local, x.new_ones(local.shape))
            going.append(back[stage].start(outputs))
        results = [transfer.finish(ticket) for transfer, ticket in zip(back, going, strict=True)]
        return _Combine.apply(torch.cat(results), weights, places)
