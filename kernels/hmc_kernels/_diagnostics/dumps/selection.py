"""Which calls, operands and rows a dump takes. A choice that no call could satisfy is refused at once."""

import typing
from collections.abc import Collection
from typing import Any

from hmc_kernels._core.callers import Direction
from hmc_kernels._core.kernel import KERNELS, Kernel
from hmc_kernels._core.quantized import count_blocks
from hmc_kernels._core.records import Field
from hmc_kernels._diagnostics.calls import NamedCall, kernel_names, kernel_of, operand_fields
from hmc_kernels._options import require

DIRECTIONS: tuple[str, ...] = typing.get_args(Direction)
_BY_TASK = {"tokens", "parameter"}
_USE_L0 = "use level='L0'"


def as_choices(name: str, given: Any, *kinds: type) -> tuple[Any, ...]:
    """One value or several. None gives (), which stands for all."""
    if given is None:
        return ()
    values = tuple(given) if isinstance(given, list | tuple | set | frozenset | range) else (given,)
    require(values, f"{name} is empty, so nothing would match: None takes all")
    for value in values:
        if not isinstance(value, kinds) or isinstance(value, bool):
            wanted = " or ".join(kind.__name__ for kind in kinds)
            raise TypeError(f"{name} must be one {wanted}, or a list of them, not {value!r}")
        require(not isinstance(value, int) or value >= 0, f"{name} counts from 0, so it cannot be {value}")
    return tuple(dict.fromkeys(values))


def require_known(name: str, values: Collection[str], known: Collection[str], where: str = "") -> None:
    for value in values:
        require(value in known, f"unknown {name} {value!r}{where}: use one of {', '.join(known)}")


def is_in_layer(module: str | None, layer: int | str) -> bool:
    """A number is the first one in the module's name, and a string is any run of the name's parts."""
    if module is None:
        return False
    if isinstance(layer, str):
        return f".{layer}." in f".{module}."
    return next((int(part) for part in module.split(".") if part.isdecimal()), None) == layer


def _stage_operands(kernel: type[Kernel[Any]], stage: str) -> dict[str, Field]:
    fields = operand_fields(kernel, kernel.Outputs)
    return {name: fields[name] for name in kernel.stages[stage].split() if name != "|"}


class Selection:
    """
    Attributes:
        choices: For each argument of `dump`, the values that it takes. () is all.
    """

    def __init__(self, level: str, modules: Collection[str], **given: Any) -> None:
        kinds = {"layer": (int, str), "invocation": (int,), "task": (int,)}
        self.level = level
        self.choices = {name: as_choices(name, v, *kinds.get(name, (str,))) for name, v in given.items()}
        # A profile joins the stages that run as one with "+".
        self.choices["stage"] = tuple(part for name in self.choices["stage"] for part in name.split("+"))
        kernels, directions = self.choices["kernel"], self.choices["direction"]
        require_known("level", [level], ("L0", "L1"))
        require_known("kernel", kernels, kernel_names())
        require_known("direction", directions, DIRECTIONS)
        require(level == "L1" or not self.choices["task"], "L0 is a whole call: a task needs level='L1'")
        for kernel in kernels if level == "L1" else ():
            require(KERNELS[kernel].task_tokens, f"{kernel} is not cut into tasks by token: {_USE_L0}")
        for layer in self.choices["layer"]:
            require(modules, "choosing a layer needs the model, for its modules' names")
            require(
                any(is_in_layer(module, layer) for module in modules),
                f"the model has no layer {layer!r}: give a decoder layer's number, or a name from "
                f"model.named_modules(), such as {list(modules)[len(modules) // 2]!r}",
            )
        kernels = kernels or tuple(n for n in kernel_names() if level == "L0" or KERNELS[n].task_tokens)
        declared = (
            kernel_of(kernel, direction) for kernel in kernels for direction in directions or DIRECTIONS
        )
        self._check_operands(self._check_stages(list(dict.fromkeys(declared))))

    def _check_stages(self, kernels: list[type[Kernel[Any]]]) -> list[dict[str, Field]]:
        """Returns the operands that are left to choose from."""
        if not (stages := self.choices["stage"]):
            return [operand_fields(kernel, kernel.Outputs) for kernel in kernels]
        known = dict.fromkeys(stage for kernel in kernels for stage in kernel.stages)
        staged = ", ".join(name for name in kernel_names() if KERNELS[name].stages)
        require(known, f"only {staged} have stages: leave `stage` out")
        require_known("stage", stages, known, " for these kernels and directions")
        left: list[dict[str, Field]] = []
        for stage in stages:
            found = {kernel: _stage_operands(kernel, stage) for kernel in kernels if stage in kernel.stages}
            written = (
                {field.kind for name, field in fields.items() if name in operand_fields(kernel.Outputs)}
                for kernel, fields in found.items()
            )
            require(
                self.level == "L0" or any(kinds != {"reduction"} for kinds in written),
                f"stage {stage!r} writes only reductions, which have no value for one task: {_USE_L0}",
            )
            left += found.values()
        require(
            any(left),
            f"stage {stages[0]!r} has no operands, since its values stay in the kernel's workspace: "
            "leave `stage` out to get the whole call",
        )
        return left

    def _check_operands(self, left: list[dict[str, Field]]) -> None:
        known = sorted({name for fields in left for name in fields})
        require_known("operand", self.choices["operand"], known, " for these kernels, directions and stages")
        for name in self.choices["operand"] if self.level == "L1" else ():
            kinds = {fields[name].kind for fields in left if name in fields}
            why = "is a reduction, which many tasks add to" if "reduction" in kinds else "has no token rows"
            require(kinds & _BY_TASK, f"{name} {why}, so no task has its value: {_USE_L0}")

    def takes(self, name: str, value: Any) -> bool:
        if name == "layer":
            return not self.choices[name] or any(is_in_layer(value, layer) for layer in self.choices[name])
        return not self.choices[name] or value in self.choices[name]

    def stages(self, named: NamedCall[Any]) -> list[str]:
        """Those of the chosen ones that this call runs."""
        own = named.call.stages
        signs = {
            stage: own[stage].partition("|")[0].split() for stage in self.choices["stage"] if stage in own
        }
        return [stage for stage, names in signs.items() if not names or named.operands.keys() & names]

    def operands(self, named: NamedCall[Any]) -> set[str]:
        names = {name for name in named.operands if self.takes("operand", name)}
        if self.choices["stage"]:
            names &= {
                name for stage in self.stages(named) for name in _stage_operands(type(named.call), stage)
            }
        if self.level == "L0":
            return names
        return {
            name for name in names if named.call.task_tokens and named.operands[name].field.kind in _BY_TASK
        }

    def tasks(self, named: NamedCall[Any]) -> list[tuple[int | None, slice | None]]:
        """Each dump's task and token rows."""
        if self.level == "L0" or not (tile := named.call.task_tokens):
            return [(None, None)]
        tokens = named.tokens
        chosen = self.choices["task"] or range(max(1, count_blocks(tokens, tile)))
        return [(task, slice(min(task * tile, tokens), min((task + 1) * tile, tokens))) for task in chosen]
