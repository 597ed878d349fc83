"""One call of the model that may be a launch, and what its stages take from it."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from hmc_kernels._interface import FEW_QUERIES, interception, needs_dispatcher
from hmc_patches.compat.torch import has_global_hooks
from hmc_patches.compat.transformers import CACHE_NAMES
from hmc_patches.decoding.guard import PRIMITIVES
from hmc_patches.decoding.units import OUTPUT_FLAGS

#: Beyond this many in a step, Python's share of the time is small.
MOST_TOKENS = 32
#: These arguments are copied in.
COPIED = ("input_ids", "inputs_embeds", "position_ids")


class UnfitStepError(Exception):
    """Why this one step runs module by module."""


class Step:
    """
    Attributes:
        past: The tokens in the cache before it, with their padding.
        key: Steps with the same one can share a list of stages.
        values: What its sources and parts have worked out.
    """

    def __init__(self, arguments: dict[str, Any], tokens: Tensor, cache: Any) -> None:
        if not tokens.is_cpu:
            raise UnfitStepError(f"its tokens are on {tokens.device.type}")
        if type(cache) is not DynamicCache or cache.offloading or "update" in vars(cache):
            raise UnfitStepError(f"its cache is a {type(cache).__name__} that we do not know")
        if needs_dispatcher():
            raise UnfitStepError(interception() or "a profiler, a tracer or a dispatch mode is on")
        if has_global_hooks() or torch.is_autocast_enabled("cpu"):
            raise UnfitStepError("there is a hook on all modules" if has_global_hooks() else "autocast is on")
        self.arguments, self.cache, self.past = arguments, cache, int(cache.get_seq_length())
        self.batch, self.queries = tokens.shape[:2]
        self.total, self.attention_mask = self.past + self.queries, arguments.get("attention_mask")
        self.values: dict[object, Any] = {}
        self.key = (torch.is_inference_mode_enabled(), *map(self._describe, arguments.items()))

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Step | None":
        """None unless the call adds a few tokens to a cache that has some."""
        tokens, cache = (
            arguments.get("input_ids"),
            arguments.get(CACHE_NAMES[0], arguments.get(CACHE_NAMES[1])),
        )
        tokens, axes = (arguments.get("inputs_embeds"), 3) if tokens is None else (tokens, 2)
        if cache is None or not isinstance(tokens, Tensor) or tokens.ndim != axes:
            return None
        batch, queries = tokens.shape[:2]
        if not (0 < batch * queries <= MOST_TOKENS and queries <= FEW_QUERIES):
            return None
        if type(cache) is DynamicCache and not cache.get_seq_length():
            return None
        return cls(arguments, tokens, cache)

    def _describe(self, argument: tuple[str, Any]) -> Hashable:
        name, value = argument
        if name in CACHE_NAMES:
            return name
        if name in OUTPUT_FLAGS and value not in (None, False):
            raise UnfitStepError(f"{name} is set")
        if isinstance(value, PRIMITIVES):
            return argument
        if type(value) is Tensor and value.is_cpu:
            if name in COPIED:
                return name, value.shape, value.dtype
            if name == "attention_mask" and value.shape == (self.batch, self.total):
                return name
        raise UnfitStepError(f"it was given {name} in a form that no stage takes")

    @functools.cached_property
    def real(self) -> Tensor | None:
        """[B, total]: which tokens are no padding. None if all are."""
        mask = self.attention_mask
        return (
            None if mask is None or mask.count_nonzero().item() == mask.numel() else mask.bool().contiguous()
        )

    @functools.cached_property
    def padding(self) -> list[int]:
        """How many tokens at the start of each sequence are."""
        if self.real is None:
            return [0] * self.batch
        real = self.real.numpy()
        counts = self.total - real.sum(1)
        if (counts > self.past).any() or (counts != real.argmax(1)).any():
            raise UnfitStepError("it has sparse attention, and padding that is not all on the left")
        return counts.tolist()


class Source:
    """Something outside the list of stages that they read or write."""

    def prepare(self, step: Step, variables: list[int]) -> bool:
        """Before the launch. It changes nothing that others see. False if the stages do not fit any more."""
        raise NotImplementedError

    def commit(self, step: Step) -> None:
        """After the launch."""


class Argument(Source):
    def __init__(self, name: str, like: Tensor) -> None:
        self._name, self.tensor = name, torch.empty(like.shape, dtype=like.dtype, device="cpu")

    def prepare(self, step: Step, variables: list[int]) -> bool:
        self.tensor.copy_(step.arguments[self._name])
        return True


class Integers(Source):
    """Positions, counts or spans, which follow from the step's lengths."""

    def __init__(self, compute: Callable[[Step], Any], step: Step) -> None:
        self._compute, self._array = compute, np.array(compute(step), np.int64)
        self.tensor = torch.from_numpy(self._array)

    def prepare(self, step: Step, variables: list[int]) -> bool:
        self._array[...] = self._compute(step)
        return True


class Placeholder:
    """Stands for an argument while a step is recorded. Code that looks into it cannot be recorded."""

    def real(self, step: Step) -> Any:
        """What a unit gets that is called."""
        raise NotImplementedError
