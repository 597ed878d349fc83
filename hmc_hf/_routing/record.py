"""`record_routing`."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from hmc_hf._routing.histories import Histories, History, Piece, piece_of
from hmc_patches.routing.blocks import Block, find_blocks
from hmc_patches.routing.calls import ModelCall, watching


@dataclass(eq=False)
class RoutingRecord:
    """The experts of each token of some sequences, without padding. It can be built from another engine's.

    Attributes:
        input_ids: For each sequence, [T].
        experts: For each sequence, integers [T, MoE layers, K]. With -1, the gate chooses for that token.
    """

    input_ids: list[Tensor] = field(default_factory=list)
    experts: list[Tensor] = field(default_factory=list)


class _Recorder:
    def __init__(self, blocks: list[Block]) -> None:
        self._blocks, self._histories, self.kept = blocks, Histories(), list[History]()
        self._call: tuple[History, Piece] | None = None
        self._seen: dict[int, Tensor] = {}

    def begin(self, call: ModelCall) -> None:
        self._call, self._seen = (self._histories.before(call), piece_of(call)), {}

    def see(self, layer: int, ids: Tensor) -> None:
        if self._call is None:  # checkpointing runs a layer again outside the model's call
            return
        tokens = self._call[1].input_ids
        if layer in self._seen or ids.shape[:-1].numel() != tokens.numel():
            raise ValueError(
                f"{self._blocks[layer].describe()} does not route each token of a call once, so its routing "
                "cannot be recorded"
            )
        self._seen[layer] = ids.reshape(*tokens.shape, -1).to(tokens.device, torch.int32, copy=True)

    def end(self, call: ModelCall | None) -> None:
        begun, self._call = self._call, None
        if call is None or begun is None:
            return
        if unseen := [block for layer, block in enumerate(self._blocks) if layer not in self._seen]:
            raise ValueError(
                f"no expert ids were seen from {unseen[0].describe()}: it returns none, was not called, or "
                "was compiled before the recording began"
            )
        history, piece = begun
        if not history.length:
            self.kept.append(history)
        history.append(piece._replace(experts=torch.stack([self._seen[n] for n in sorted(self._seen)], 2)))
        self._histories.after(call, history)


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[RoutingRecord]:
    """Record the experts that each token chooses, in forward passes or through `generate`.

    The record is filled as the context ends. It has a sequence for each row or packed example, in order. The
    last token that `generate` returns has not been through the model, so the record lacks it.
    """
    blocks, record = find_blocks(model), RoutingRecord()
    recorder = _Recorder(blocks)
    with watching(model, blocks, recorder.begin, recorder.end), contextlib.ExitStack() as hooks:
        for layer, block in enumerate(blocks):
            hooks.enter_context(block.showing_ids(functools.partial(recorder.see, layer)))
        yield record
    for whole in map(History.whole, recorder.kept):
        for row, columns in whole.examples():
            record.input_ids.append(whole.input_ids[row, columns])
            record.experts.append(whole.experts[row, columns])
