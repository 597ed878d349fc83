"""Notices any change to modules since their stages were recorded, but one to their weights' values.

It runs for each token, on cold caches, so its usual check loops in C and touches few objects. It holds the
parameters and not their data, so moving or casting the model frees the old weights at once.
"""

import inspect
import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig

from hmc_kernels._interface import PLAIN_TENSORS, dict_version, same_layouts
from hmc_patches.compat.torch import BUFFERS, forward_hook_tables, own_children, own_parameters
from hmc_patches.decoding.units import BOOKKEEPING, counts, own_tensors

#: The attribute in which a model keeps its programs.
DECODER = "_hmc_decoder"
PRIMITIVES = (bool, int, float, str, type(None))
_FORWARD = operator.attrgetter("forward")


def _holds(table: dict[Any, Any], copy: dict[Any, Any]) -> bool:
    """Whether it has the same things as its copy. A number may have been set again."""
    return list(table) == list(copy) and all(
        now is then or (type(now) is type(then) and isinstance(now, PRIMITIVES) and now == then)
        for now, then in zip(table.values(), copy.values(), strict=True)
    )


class Guard:
    """
    Args:
        modules: All that they hold is watched, with their configs and the namespaces of their forwards.
        outlines: Of these, only the classes and the children.
        settings: More values, whose contents are watched.
    """

    def __init__(
        self,
        modules: Iterable[nn.Module],
        outlines: Iterable[nn.Module] = (),
        settings: Iterable[object] = (),
    ) -> None:
        modules, outlines = list(modules), list(outlines)
        self._modules = modules + outlines
        self._classes: list[Any] = list(dict.fromkeys(map(type, self._modules)))
        self._hooks = [table for module in modules for table in forward_hook_tables(module)]
        self._tables: list[dict[Any, Any]] = [own_children(module) for module in outlines]
        self._lists: list[list[object] | set[object]] = []
        seen: set[int] = set()
        for module in modules:
            own = (own_parameters(module), vars(module)[BUFFERS], own_children(module))
            self._tables += [vars(module), *filter(None, own)]
            for name in vars(module).keys() - BOOKKEEPING:
                self._watch(vars(module)[name], seen)
        for value in settings:
            self._watch(value, seen)
        namespaces = (getattr(inspect.unwrap(cls.forward), "__globals__", {}) for cls in self._classes)
        self._tables += {id(namespace): namespace for namespace in namespaces}.values()
        tensors = (x for module in modules for x in own_tensors(module))
        self._tensors = [x for x in tensors if type(x) in PLAIN_TENSORS and not x.is_sparse]
        self._same_layouts = same_layouts(self._tensors)
        self._table_copies = [dict(table) for table in self._tables]
        self._list_copies = [x.copy() for x in self._lists]
        self._versions, self._facts = self._read_versions(), self._read_facts()
        self._counted = self._read_hooks()

    def _watch(self, value: object, seen: set[int]) -> None:
        if isinstance(value, PreTrainedConfig):
            value = vars(value)
        if not isinstance(value, dict | list | set) or id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, dict):
            self._tables.append(value)
        elif not any(isinstance(member, Tensor) for member in value):
            self._lists.append(value)
        for member in value.values() if isinstance(value, dict) else value:
            self._watch(member, seen)

    def _read_hooks(self) -> list[object]:
        return [hook for table in self._hooks for hook in table.values() if counts(hook)]

    def _read_versions(self) -> list[object]:
        return [RemovableHandle.next_id, *map(dict_version, self._tables)]  # every new hook takes a handle

    def _read_facts(self) -> list[object]:
        addresses = list(map(Tensor.data_ptr, self._tensors))
        return [addresses, list(map(type, self._modules)), list(map(_FORWARD, self._classes))]

    def holds(self) -> bool:
        if (versions := self._read_versions()) != self._versions:
            if self._read_hooks() != self._counted or not all(map(_holds, self._tables, self._table_copies)):
                return False
            self._versions = versions  # it was changed back
        return self._lists == self._list_copies and self._same_layouts() and self._read_facts() == self._facts


class ModelGuard:
    """The model holds this, so this must not hold the model, or `del model` would free nothing."""

    def __init__(
        self, model: nn.Module, inside: Iterable[nn.Module], outlines: Iterable[nn.Module] = ()
    ) -> None:
        self._attributes = self._read(model)
        self._inside = Guard(inside, outlines, [own_children(model), model.config])
        self._version = dict_version(vars(model))

    @staticmethod
    def _read(model: nn.Module) -> dict[str, object]:
        return {name: value for name, value in vars(model).items() if name != DECODER}

    def holds(self, model: nn.Module) -> bool:
        if (version := dict_version(vars(model))) != self._version:
            if not _holds(self._read(model), self._attributes):
                return False
            self._version = version
        return self._inside.holds()
