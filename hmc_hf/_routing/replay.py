"""`replay_routing`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hmc_hf._routing.histories import Histories, History, piece_of
from hmc_hf._routing.record import RoutingRecord
from hmc_patches.compat.torch import CHECKPOINT_FUNCTIONS
from hmc_patches.core.state import SKIPPED, patch_of
from hmc_patches.core.swap import has_forward_override
from hmc_patches.modules import gates
from hmc_patches.routing.blocks import Block, find_blocks
from hmc_patches.routing.calls import ModelCall, watching

Tables = Mapping[nn.Module, Tensor | None]


def _check_gates(blocks: list[Block]) -> None:
    for block in blocks:
        for gate in block.gates:
            if patch_of(gate) is None or has_forward_override(gate):
                reason = "its forward is another library's" if patch_of(gate) else vars(gate).get(SKIPPED)
                raise ValueError(
                    f"replay needs patched gates, and {block.describe()} is not: "
                    f"{reason or 'call patch_model'}"
                )


def _check_record(record: RoutingRecord, blocks: list[Block]) -> None:
    if not isinstance(record, RoutingRecord):
        raise TypeError(f"record must be a hmc_hf.RoutingRecord, not {type(record).__name__}")
    if not record.experts or len(record.input_ids) != len(record.experts):
        raise ValueError(
            f"the record has the tokens of {len(record.input_ids)} sequences and the experts of "
            f"{len(record.experts)}: record_routing fills it as its context ends"
        )
    gate: Any = blocks[0].gates[0]
    counts = torch.tensor([gates.sizes(block.gates[0], block.row)[0] for block in blocks])  # type: ignore[arg-type]
    for number, (ids, experts) in enumerate(zip(record.input_ids, record.experts, strict=True)):
        for name, x in (("input_ids", ids), ("experts", experts)):
            if not isinstance(x, Tensor) or x.is_floating_point() or x.dtype == torch.bool:
                raise TypeError(f"the record's {name}[{number}] must be a tensor of integers")
        if ids.ndim != 1:
            raise ValueError(f"the record's input_ids[{number}] has shape {list(ids.shape)}, but must be [T]")
        if list(experts.shape) != (shape := [len(ids), len(blocks), gate.top_k]):
            raise ValueError(
                f"the record's experts[{number}] has shape {list(experts.shape)}, but must be "
                f"[T, MoE layers, K] = {shape}: is it of another model?"
            )
        if len(bad := (((ids := experts.cpu().long()) < -1) | (ids >= counts[:, None])).nonzero()):
            token, layer, slot = bad[0].tolist()
            raise ValueError(
                f"the record's experts[{number}] has the id {int(ids[token, layer, slot])} at token "
                f"{token}, but {blocks[layer].describe()} has {int(counts[layer])} experts"
            )


@contextlib.contextmanager
def _installed(tables: Tables) -> Iterator[None]:
    before = {gate: vars(gate).get(gates.REPLAYED) for gate in tables}
    _install(tables)
    try:
        yield
    finally:
        _install(before)


def _install(tables: Tables) -> None:
    for gate, table in tables.items():
        if table is None:
            vars(gate).pop(gates.REPLAYED, None)
        elif vars(gate).get(gates.REPLAYED) is not table:
            vars(gate)[gates.REPLAYED] = table


def _checkpoint(own: Callable[..., Any], tables: Tables, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Backward runs the function again, perhaps after other batches or after the context."""

    def replaying(*args: Any, **kwargs: Any) -> Any:
        with _installed(tables):
            return function(*args, **kwargs)

    return own(replaying, *args, **kwargs)


class _Replayer:
    def __init__(self, blocks: list[Block], record: RoutingRecord) -> None:
        self._blocks, self._experts, self._histories = blocks, record.experts, Histories()
        self._tokens = pad_sequence([ids.cpu().long() for ids in record.input_ids], True, -1)
        self._history, self._undo = History(), contextlib.ExitStack()
        self._reused: list[Tensor] = []

    def _find(self, ids: Tensor, number: int, row: int) -> Tensor:
        """The experts of as many of these tokens as the record has. That may be all but the last."""
        width = min(len(ids), self._tokens.shape[1])
        agreed = (self._tokens[:, :width] == ids[:width]).cumprod(1).sum(1)
        best = number if number < len(agreed) and agreed[number] == agreed.max() else int(agreed.argmax())
        if (count := int(agreed[best])) < len(ids) - 1:
            ends = count == len(self._experts[best])
            raise ValueError(
                f"row {row} of the batch does not fit the routing record: it has {len(ids)} tokens without "
                f"padding, and the closest recorded sequence, {best}, "
                f"{'has only' if ends else 'differs after'} {count}. Record these tokens, "
                "and mask the padding"
            )
        return self._experts[best][:count]

    def _tables(self, call: ModelCall) -> Tensor:
        """[layers, 2, tokens, K], as the gates take it."""
        self._history = self._histories.before(call)
        past = self._history.length
        self._history.append(piece_of(call))
        whole = self._history.whole()
        chosen = torch.full((*call.input_ids.shape, *self._experts[0].shape[1:]), -1, device="cpu")
        for number, (row, columns) in enumerate(whole.examples()):
            experts = self._find(whole.input_ids[row, columns], number, row)
            first = int((columns < past).sum())
            chosen[row, columns[first : len(experts)] - past] = experts[first:].cpu().long()
        chosen = chosen.flatten(0, 1).transpose(0, 1)
        free = (chosen < 0).any(2, keepdim=True).expand_as(chosen)
        return torch.stack((chosen.masked_fill(free, 0), free.long()), 1).to(call.input_ids.device)

    def begin(self, call: ModelCall) -> None:
        by_layer = list(self._tables(call))
        if not torch.is_grad_enabled():  # a decoding step's launch has their addresses
            if not self._reused or self._reused[0].shape != by_layer[0].shape:
                with torch.inference_mode(False):
                    self._reused = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in by_layer]
            by_layer = [old.copy_(new) for old, new in zip(self._reused, by_layer, strict=True)]
        tables = {gate: x for block, x in zip(self._blocks, by_layer, strict=True) for gate in block.gates}
        _install(tables)
        for module in call.model.modules() if torch.is_grad_enabled() else ():
            for name in vars(module).keys() & CHECKPOINT_FUNCTIONS:
                inside = {gate: tables[gate] for gate in module.modules() if gate in tables}
                self._undo.callback(setattr, module, name, own := getattr(module, name))
                setattr(module, name, functools.partial(_checkpoint, own, inside))

    def end(self, call: ModelCall | None) -> None:
        self._undo.close()
        if call is not None:
            self._histories.after(call, self._history)


@contextlib.contextmanager
def replay_routing(model: nn.Module, record: RoutingRecord) -> Iterator[None]:
    """Send each token to the experts that it has in the record. Their weights come from the current gate.

    A row or a packed example is found in the record by its tokens. So a batch may have any of the sequences,
    in any order, cut short and padded in any way. The gate chooses for padding, and for a last token that the
    record lacks. A row that fits no sequence raises `ValueError`. The model's gates must be patched.
    """
    _check_gates(blocks := find_blocks(model))
    _check_record(record, blocks)
    replayer, idle = (
        _Replayer(blocks, record),
        dict.fromkeys(gate for block in blocks for gate in block.gates),
    )
    with _installed(idle), watching(model, blocks, replayer.begin, replayer.end):
        yield
