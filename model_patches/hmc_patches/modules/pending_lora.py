"""Carries adapters' factors from PEFT's wrappers to the experts that they call, for that call alone.

They cannot travel as arguments, because hooks and other libraries' forwards lie between the two.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from hmc_kernels._interface import LoRAWeights


class _Slot:
    def __init__(self) -> None:
        #: The experts that are being called, and an adapter or None for each stack that has a wrapper.
        #: Not a default on the class: the compiler of torch 2.9 would read that in place of a thread's own.
        self.pending: tuple[nn.Module, dict[str, LoRAWeights | None]] | None = None


class _ThreadSlot(_Slot, threading.local):
    pass


_running = _ThreadSlot()
#: The compiler cannot write to a thread's own state. It traces a `try` block whole or not at all, so what it
#: writes here is gone again before any code runs.
_traced = _Slot()


def pending(experts: nn.Module) -> Mapping[str, LoRAWeights | None]:
    found = _traced.pending or _running.pending
    return found[1] if found is not None and found[0] is experts else {}


def call_with(experts: nn.Module, stack: str, lora: LoRAWeights | None, call: Callable[[], Any]) -> Any:
    """None hides the adapter of a call further out, where a hook has called the model again."""
    slot = _traced if torch.compiler.is_dynamo_compiling() else _running
    before = slot.pending
    try:
        slot.pending = experts, {**pending(experts), stack: lora}
        return call()
    finally:
        slot.pending = before
