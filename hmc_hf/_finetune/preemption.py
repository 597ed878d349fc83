"""`--enable-jit-checkpoint`. Trainer's own ends the run as if it had finished, and each process alone."""

import contextlib
import signal
from collections.abc import Iterator

import torch
from transformers import TrainerCallback

from hmc_hf._finetune.ranks import all_reduce, say

_DEADLINES = (
    "After SIGTERM this run ends its step and saves. A launcher may kill it first: accelerate launch waits "
    "5 seconds for one process, and 30 for several. For more time, start one process with hmc-hf finetune, "
    "and for several set TORCH_ELASTIC_SHUTDOWN_TIMEOUT."
)


class PreemptedError(Exception):
    """The run has been saved, and is unfinished."""


class Preemption(TrainerCallback):
    """When any process gets SIGTERM, all end their step, save it and stop.

    Attributes:
        is_due: The same in every process.
    """

    def __init__(self) -> None:
        self._signalled = self.is_due = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        say(_DEADLINES)
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.is_due = bool(all_reduce(torch.tensor(int(self._signalled))))
