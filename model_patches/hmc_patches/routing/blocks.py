"""Finds each gate with the experts that it feeds, and its selection bias."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hmc_kernels._interface import not_compiled
from hmc_patches.compat.torch import own_children
from hmc_patches.core.swap import base_layer_of
from hmc_patches.decoding.units import RoutingHook
from hmc_patches.families.moe import GATES
from hmc_patches.families.presets import BIAS
from hmc_patches.families.specs import Gate
from hmc_patches.modules import experts, gates


class Block(NamedTuple):
    """
    Attributes:
        gates: One, and the copies that PEFT trains.
    """

    name: str
    module: nn.Module
    gates: list[nn.Module]
    experts: nn.Module

    @property
    def row(self) -> Gate | None:
        rows = (GATES.get(cls.__name__) for cls in type(self.gates[0]).__mro__)
        return next((row for row in rows if isinstance(row, Gate)), None)

    def describe(self) -> str:
        return f"the {type(self.gates[0]).__name__} of {self.name or 'the model'}"

    @contextlib.contextmanager
    def showing_ids(self, see: Callable[[Tensor], None]) -> Iterator[None]:
        """Gives `see` the gate's choices. They are taken at the experts, as a decoding launch shows them."""

        def before_experts(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            if (ids := expert_ids(args, kwargs)) is not None:
                see(ids)

        with contextlib.ExitStack() as hooks:
            if self.row and self.row.has_zero_experts:
                for gate in self.gates:
                    hooks.enter_context(
                        gate.register_forward_hook(not_compiled(lambda _, __, out: see(out[2])))
                    )
            else:
                hooks.enter_context(
                    self.experts.register_forward_pre_hook(RoutingHook(before_experts), with_kwargs=True)
                )
            yield

    def selection_biases(self) -> list[tuple[Any, str]]:
        """The module that holds each, and its name there."""
        row, gate = self.row, self.gates[0]
        if row is None or row.hash_table or (row.bias_if and not getattr(gate, row.bias_if)):
            return []
        if row.argument:
            return [(self.module, row.argument)]
        if row.bias and isinstance(getattr(gate, row.bias), nn.Module):
            return [(getattr(gate, row.bias), BIAS) for gate in self.gates]
        return [(gate, row.bias) for gate in self.gates if row.bias]


def _gates_in(child: nn.Module) -> list[nn.Module]:
    copies = own_children(child).get("modules_to_save")
    found = [child] if copies is None else [own_children(child)["original_module"], *copies.children()]
    return [gate for gate in map(base_layer_of, found) if gates.recognises(gate)]


def find_blocks(model: nn.Module) -> list[Block]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    blocks = []
    for name, module in model.named_modules():
        children = list(module.children())
        found = [gate for child in children for gate in _gates_in(child)]
        stacks = [child for child in map(base_layer_of, children) if experts.recognises(child)]
        if found and len(stacks) == 1:
            blocks.append(Block(name, module, found, stacks[0]))
    if not blocks:
        raise ValueError(
            f"this {type(model).__name__} has no gate that passes expert ids to a block of experts"
        )
    return blocks


def expert_ids(args: tuple[object, ...], kwargs: dict[str, object]) -> Tensor | None:
    """Among the arguments of a block of experts."""
    tensors = (one for one in (*args, *kwargs.values()) if isinstance(one, Tensor) and not one.is_meta)
    return next((one for one in tensors if one.dtype in (torch.int64, torch.int32)), None)
