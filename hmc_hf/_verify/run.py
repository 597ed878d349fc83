"""Runs one case: its error against the reference, what ran it, and its time."""

import math
import statistics
import traceback
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from hmc_hf._machine import seconds_of
from hmc_hf._verify.case import Case
from hmc_kernels import FallbackWarning
from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._core.compare import SAMPLE_FLOOR, measure
from hmc_kernels._core.dispatch import BACKENDS
from hmc_kernels._core.records import map_tensors
from hmc_kernels._fallback import warn_once

_LEAST_SECONDS, _MOST_REPEATS = 0.2, 20
_NOISE = 1.1


class Outcome(NamedTuple):
    """`status` is "ok", "ok, with a fallback", or in capitals something to report."""

    status: str
    error: float | None = None
    seconds: float | None = None
    reference_seconds: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_slower(self) -> bool:
        """Than the reference, by more than noise. After a fallback, that is what was timed."""
        return self.status == "ok" and (self.seconds or 0) > _NOISE * (self.reference_seconds or math.inf)


class _Call:
    def __init__(self, case: Case, device: torch.device) -> None:
        self._run, self._device = case.run, device
        self._trained = [tensor.to(device, copy=True).requires_grad_() for tensor in case.trained]
        self._fixed = map_tensors(lambda tensor: tensor.to(device), case.fixed)
        self._seeds: list[Tensor] = []

    def __call__(self, backend: str) -> list[Tensor]:
        outputs = list(self._run(backend, *self._trained, *self._fixed))
        if not self._trained:
            return outputs
        if not self._seeds:
            generator = torch.Generator().manual_seed(1)
            self._seeds = [torch.randn(out.shape, generator=generator).to(out) for out in outputs]
        return [*outputs, *torch.autograd.grad(outputs, self._trained, self._seeds)]

    def seconds(self, backend: str) -> float:
        times: list[float] = []
        while len(times) < _MOST_REPEATS and sum(times) < _LEAST_SECONDS:
            times.append(seconds_of(lambda: self(backend), self._device))
        return statistics.median(times)


def _error(got: list[Tensor], want: list[Tensor]) -> float:
    """Only the norm counts: among thousands of tokens, a near tie rightly moves a few whole values.

    The operands are finite, so NaN is wrong even where the reference has it too.
    """
    if any(tensor.isnan().any() for tensor in want):
        return math.inf
    return max(
        measure([one], [other], 0, SAMPLE_FLOOR).relative for one, other in zip(got, want, strict=True)
    )


def _faults() -> int:
    """The calls so far that fell back because a kernel is broken here, and not just absent."""
    return sum(backend.faults for backend in BACKENDS.values() if isinstance(backend, DeviceBackend))


def verify(case: Case, device: torch.device, backend: str, oracle: torch.device | None = None) -> Outcome:
    """The true results are the reference's on the device `oracle`, or else on the CPU.

    The reference is checked on `device` too, since every fallback rests on it.
    """
    try:
        want, call = _Call(case, oracle or torch.device("cpu"))("reference"), _Call(case, device)
        earlier_faults = _faults()
        warn_once.cache_clear()
        with warnings.catch_warnings(record=True, action="always") as caught:
            error = _error(call(backend), want)
        notes = tuple(dict.fromkeys(str(warning.message) for warning in caught or ()))
        fell_back = any(warning.category is FallbackWarning for warning in caught or ())
        reference_error = _error(call("reference"), want)
        times = call.seconds(backend), call.seconds("reference")
    except Exception:
        return Outcome("ERROR", notes=(traceback.format_exc(),))
    if reference_error > case.tolerance:
        status, notes = "WRONG", (*notes, f"The reference is off by {reference_error:.2g} on {device}.")
    elif error > case.tolerance:
        status = "WRONG"
    elif _faults() > earlier_faults:
        status = "KERNEL FAILED, fell back"
    else:
        status = "ok, with a fallback" if fell_back else "ok"
    return Outcome(status, error, *times, notes)
