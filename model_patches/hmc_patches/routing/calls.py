"""Tells of each call of a model: its tokens, which of them are padding, and where its examples lie."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hmc_patches.compat.transformers import CACHE_NAMES, cache_in
from hmc_patches.core.forwards import by_name, parameters_of
from hmc_patches.core.swap import stock_class
from hmc_patches.decoding.units import CallHook
from hmc_patches.routing.blocks import Block


@dataclass
class ModelCall:
    """
    Attributes:
        cache: Once the call has ended, also the one that the model has made.
    """

    model: nn.Module
    arguments: dict[str, Any]
    cache: Any

    @property
    def input_ids(self) -> Tensor:
        if (ids := self.arguments.get("input_ids")) is None:
            raise ValueError("a routing record knows a sequence by its tokens: call the model with input_ids")
        return ids

    def real(self) -> Tensor:
        """bool [B, T]: which of its tokens are no padding."""
        tokens, mask = self.arguments.get("input_ids"), self.arguments.get("attention_mask")
        tokens = self.arguments["inputs_embeds"] if tokens is None else tokens
        if mask is None:
            return tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            raise ValueError(
                "the padding cannot be read from this attention_mask: give one of shape [batch, tokens], and "
                "generate with the default cache"
            )
        return mask[:, -tokens.shape[1] :].to(tokens.device) != 0

    def starts(self) -> Tensor:
        """bool [B, T]: where a packed example starts. As in transformers, a mask rules packing out."""
        positions, ids = self.arguments.get("position_ids"), self.input_ids
        if positions is None or self.arguments.get("attention_mask") is not None:
            return torch.zeros_like(ids, dtype=torch.bool)
        return ((positions[0] if positions.ndim == 3 else positions) == 0).expand_as(ids).to(ids.device)


@contextlib.contextmanager
def watching(
    model: nn.Module,
    blocks: list[Block],
    begin: Callable[[ModelCall], None],
    end: Callable[[ModelCall | None], None],
) -> Iterator[None]:
    """Calls `begin` and `end` around each call of the model. If that fails, `end` is given None.

    PEFT skips the hooks of the model that it wraps, and TRL may call only the base model. So the call is that
    of the outermost of transformers' models that has all the blocks, and is reached.
    """
    running: list[ModelCall] = []

    def before(names: list[str], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        after(module, args, None)  # an interrupt calls no hook
        if not running:
            arguments = by_name(names, args, kwargs)
            cache = next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)
            running.append(ModelCall(module, arguments, cache))
            begin(running[0])

    def after(module: nn.Module, args: object, output: object) -> None:
        if running and running[0].model is module:
            call = running.pop()
            if call.cache is None and isinstance(output, ModelOutput):
                call.cache = cache_in(output)[1]
            end(None if output is None else call)

    wanted = {block.module for block in blocks}
    models = [
        one for one in model.modules() if isinstance(one, PreTrainedModel) and wanted <= {*one.modules()}
    ]
    if not models:
        raise ValueError(f"this {type(model).__name__} must be, or wrap, one model of transformers")
    with contextlib.ExitStack() as hooks:
        for one in models:
            hook = CallHook(functools.partial(before, parameters_of(stock_class(one).forward)))
            hooks.enter_context(one.register_forward_pre_hook(hook, with_kwargs=True))
            hooks.enter_context(one.register_forward_hook(CallHook(after), always_call=True))
        try:
            yield
        finally:
            if running:
                end(None)
