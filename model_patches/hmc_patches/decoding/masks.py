"""The masks of a step. transformers' own functions make them, but for one new token they are the padding."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from hmc_kernels._interface import Moving, NoStageError, Recorder
from hmc_patches.compat.transformers import ATTENTION, CACHE_NAMES, selecting
from hmc_patches.core.state import Forward
from hmc_patches.decoding.guard import PRIMITIVES
from hmc_patches.decoding.step import Placeholder, Source, Step

_CAUSAL, _SLIDING = masking_utils.create_causal_mask, masking_utils.create_sliding_window_causal_mask
_DENSE = (_CAUSAL, _SLIDING, masking_utils.create_chunked_causal_mask)


def makes_a_mask(name: str) -> bool:
    return name.startswith("create_") and name.endswith("_mask")


class _Opaque(Placeholder):
    def _refuse(self, *_: object) -> NoReturn:
        raise NoStageError("it looks into the attention mask")

    __getattr__ = __getitem__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__


class Padding(_Opaque):
    """The call's `attention_mask`."""

    def real(self, step: Step) -> Any:
        return step.attention_mask


class Mask(_Opaque):
    """What `function` would return. It reads the cache's length, so it is called before any layer runs."""

    def __init__(self, function: Forward, arguments: dict[str, Any]) -> None:
        self.function, self.config, self._fixed = function, arguments["config"], dict[str, Any]()
        self._varying = [
            name for name in ("attention_mask", "position_ids", *CACHE_NAMES) if name in arguments
        ]
        for name, value in arguments.items():
            if name == "inputs_embeds":  # only its shape and dtype count
                self._fixed[name] = torch.zeros((), dtype=value.dtype, device="cpu").expand(value.shape)
            elif name not in self._varying and (name == "config" or isinstance(value, PRIMITIVES)):
                self._fixed[name] = value
            elif name not in self._varying:
                raise NoStageError(f"its masks depend on {name}")

    def make(self, step: Step, **changes: object) -> Any:
        varying = {
            name: step.cache if name in CACHE_NAMES else step.arguments.get(name) for name in self._varying
        }
        return self.function(**self._fixed | varying | changes)

    def real(self, step: Step) -> Any:
        return step.values[self]

    def is_plain(self, window: int | None) -> bool:
        """Whether the newest token sees all the real ones in a cache that keeps this window."""
        slides = self.function is _SLIDING and window == self.config.sliding_window
        return (self.function is _CAUSAL or slides) and getattr(self.config, "is_causal", True)


class DenseMask(Source):
    """A mask as booleans [B, Q, S] for the attention kernel. Where all keys are seen, there may be none."""

    def __init__(self, mask: Mask, recorder: Recorder, step: Step) -> None:
        self._mask, self._config = mask, selecting(mask.config, ATTENTION, "sdpa")
        self._variables = recorder.add_variables(3)
        self._window: int | None = None
        self._from_padding, self._used = step.queries == 1, False
        self._first = self._make(step)

    @staticmethod
    def takes(mask: Mask) -> bool:
        return mask.function in _DENSE

    def _make(self, step: Step) -> Tensor:
        made = self._mask.make(step, config=self._config, allow_is_causal_skip=False)
        return made[:, 0].expand(step.batch, -1, -1).contiguous()

    def use(self, recorder: Recorder, step: Step, window: int | None) -> Tensor:
        """While recording, for a layer whose cache keeps this window."""
        self._from_padding &= self._mask.is_plain(window) and (not self._used or window == self._window)
        self._used, self._window = True, window
        step.values[self] = self._first
        address, *strides = self._variables
        return recorder.add_moving(self._first, Moving(address, strides=tuple(strides)))

    def settle(self, step: Step) -> bool:
        """Ends the recording. Returns whether the padding is the mask that transformers' function made."""
        first, found = vars(self).pop("_first"), self._padding(step)
        if not (self._used and self._from_padding):
            return True
        return bool(first.all()) if found is None else torch.equal(found, first)

    def _padding(self, step: Step) -> Tensor | None:
        return None if step.real is None else step.real[:, None, -(self._window or step.total) :]

    def prepare(self, step: Step, variables: list[int]) -> bool:
        if self._used:
            if self not in step.values:
                step.values[self] = self._padding(step) if self._from_padding else self._make(step)
            mask, at = step.values[self], self._variables
            variables[at.start : at.stop] = (
                (0, 0, 0) if mask is None else (mask.data_ptr(), *mask.stride()[:2])
            )
        return True

    def fits(self, step: Step, keys: int) -> bool:
        mask = step.values[self]
        return mask is None or mask.shape[2] == keys
