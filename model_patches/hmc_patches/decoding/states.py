"""Linear attention over its cached states, as stages.

A launch reads the cache's two tensors and writes two new ones, which then replace them. So a step that fails
leaves the cache as it was.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.cache_utils import LinearAttentionLayer

from hmc_kernels._interface import EMPTY, LinearAttention, Moving, NoStageError, Recorder
from hmc_patches.core.state import Patch
from hmc_patches.decoding.cache import RecordedCache
from hmc_patches.decoding.masks import Mask
from hmc_patches.decoding.step import Source, Step
from hmc_patches.decoding.units import is_foreign
from hmc_patches.modules import linear_attention


class States(Source):
    """Its variables are the addresses of the last inputs [B, W, C] and the state, and then of the next."""

    def __init__(self, recorder: Recorder, step: Step, index: int, call: LinearAttention) -> None:
        self._index, self._variables = index, recorder.add_variables(4)
        inputs = (step.batch, *call.conv_weight.shape[::-1])
        self._forms = [(Tensor, inputs, call.x.dtype, True), (Tensor, call.state_shape, torch.float32, True)]
        layer = step.cache.layers[index]
        updates = (layer.update_conv_state, layer.update_recurrent_state)
        if type(layer) is not LinearAttentionLayer or any(map(is_foreign, updates)):
            raise NoStageError(f"its cache is a {type(layer).__name__} that we do not know")

    def prepare(self, step: Step, variables: list[int]) -> bool:
        cache, index = step.cache, self._index
        if index >= len(cache.layers) or type(cache.layers[index]) is not LinearAttentionLayer:
            return False
        inputs, state = cache.get_conv_state(index), cache.get_recurrent_state(index)
        if inputs is None or state is None or cache.is_recording_past(index):
            return False
        held = [inputs.mT.contiguous(), state.contiguous()]
        if [(type(x), x.shape, x.dtype, x.is_cpu) for x in held] != self._forms:
            return False
        step.values[self] = held = [*held, *map(torch.empty_like, held)]
        variables[self._variables.start : self._variables.stop] = map(Tensor.data_ptr, held)
        return True

    def commit(self, step: Step) -> None:
        layer, (*_, inputs, state) = step.cache.layers[self._index], step.values[self]
        layer.conv_states[0], layer.recurrent_states[0] = inputs.mT, state
        layer.increase_count(0)

    def scan(self, recorder: Recorder, step: Step, call: LinearAttention, backend: str) -> Tensor:
        def moving(number: int, rows: slice | None = None) -> Tensor:
            whole = step.values[self][number]
            part = whole if rows is None else whole[:, rows]
            return recorder.add_moving(
                part, Moving(self._variables[number], part.data_ptr() - whole.data_ptr())
            )

        inputs = EMPTY(call.x, self._forms[0][1])[:, 1:]
        if inputs.numel():
            recorder.copy(inputs, moving(0, slice(1, None)))
            recorder.copy(moving(2, slice(-1)), inputs)
        recorder.copy(moving(2, slice(-1, None)), call.x)
        call = replace(call, conv_state=inputs.mT, state=moving(1))
        call.check()
        return recorder.run(call, replace(call.outputs(EMPTY, ()), final_state=moving(3)), backend).y


def _scan(call: LinearAttention, cache: RecordedCache, index: int, backend: str) -> Tensor:
    return cache.add(States, index, call).scan(cache.recorder, cache.step, call, backend)


def forward(
    patch: Patch[str],
    layer: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Any = None,
    **kwargs: Any,
) -> Tensor:
    if not isinstance(cache, RecordedCache) or cache.step.queries > 1:
        raise NoStageError("it has stages only for one new token on a cache")
    if cache.step.cache.is_recording_past(layer.layer_idx):
        raise NoStageError("its cache keeps its earlier states")
    # For one token, transformers' function makes none.
    is_own = (
        isinstance(attention_mask, Mask)
        and attention_mask.function is masking_utils.create_recurrent_attention_mask
    )
    if attention_mask is not None and not is_own:
        raise NoStageError("it has a mask of its own making")
    if reason := linear_attention.unsupported_reason(layer):
        raise NoStageError(reason)
    return linear_attention.run(layer, patch, hidden_states, cache, None, kwargs, 0, _scan)
