"""Which calls, operands and rows a dump takes. A choice that no call could satisfy is refused at once."""

from collections.abc import Collection
from typing import Any

from hmc_kernels._dumps.arguments import Call, Form
from hmc_kernels._dumps.forms import DIRECTIONS, KERNELS, form_of
from hmc_kernels._dumps.stages import STAGES, TILES, Stage
from hmc_kernels._options import require
from hmc_kernels._packed import count_blocks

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


def _stages_of(form: Form) -> dict[str, Stage]:
    return STAGES.get(form.function, {})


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
        require_known("kernel", kernels, KERNELS)
        require_known("direction", directions, DIRECTIONS)
        require(level == "L1" or not self.choices["task"], "L0 is a whole call: a task needs level='L1'")
        for kernel in kernels if level == "L1" else ():
            require(kernel in TILES, f"{kernel} is not cut into tasks by token: {_USE_L0}")
        for layer in self.choices["layer"]:
            require(modules, "choosing a layer needs the model, for its modules' names")
            require(
                any(is_in_layer(module, layer) for module in modules),
                f"the model has no layer {layer!r}: give a decoder layer's number, or a name from "
                f"model.named_modules(), such as {list(modules)[len(modules) // 2]!r}",
            )
        kernels = kernels or (KERNELS if level == "L0" else tuple(TILES))
        forms = [form_of(kernel, direction) for kernel in kernels for direction in directions or DIRECTIONS]
        self._check_operands(self._check_stages(list(dict.fromkeys(forms))))

    def _check_stages(self, forms: list[Form]) -> list[tuple[Form, Collection[str]]]:
        """Returns the operands that are left to choose from."""
        if not self.choices["stage"]:
            return [(form, form.operands) for form in forms]
        known = dict.fromkeys(name for form in forms for name in _stages_of(form))
        require(known, "only route, moe_ffn and mhc have stages: leave `stage` out")
        require_known("stage", self.choices["stage"], known, " for these kernels and directions")
        left: list[tuple[Form, Collection[str]]] = []
        for name in self.choices["stage"]:
            left += (found := [(f, _stages_of(f)[name].operands) for f in forms if name in _stages_of(f)])
            outputs = [{f.operands[n].kind for n in names if f.operands[n].output} for f, names in found]
            require(
                self.level == "L0" or any(kinds != {"reduction"} for kinds in outputs),
                f"stage {name!r} writes only reductions, which have no value for one task: {_USE_L0}",
            )
        require(
            any(names for _, names in left),
            f"stage {self.choices['stage'][0]!r} has no operands, since its values stay in the kernel's "
            "workspace: leave `stage` out to get the whole call",
        )
        return left

    def _check_operands(self, left: list[tuple[Form, Collection[str]]]) -> None:
        known = sorted({name for _, names in left for name in names})
        require_known("operand", self.choices["operand"], known, " for these kernels, directions and stages")
        for name in self.choices["operand"] if self.level == "L1" else ():
            kinds = {form.operands[name].kind for form, names in left if name in names}
            why = "is a reduction, which many tasks add to" if "reduction" in kinds else "has no token rows"
            require(kinds & {"tokens", "parameter"}, f"{name} {why}, so no task has its value: {_USE_L0}")

    def takes(self, name: str, value: Any) -> bool:
        if name == "layer":
            return not self.choices[name] or any(is_in_layer(value, layer) for layer in self.choices[name])
        return not self.choices[name] or value in self.choices[name]

    def stages(self, call: Call) -> list[str]:
        """Those of the chosen ones that this call runs."""
        present, own = _operands(call), _stages_of(call.form)
        return [n for n in self.choices["stage"] if n in own and (own[n].signs & present or not own[n].signs)]

    def operands(self, call: Call) -> set[str]:
        names = {name for name in _operands(call) if self.takes("operand", name)}
        if self.choices["stage"]:
            names &= {name for stage in self.stages(call) for name in _stages_of(call.form)[stage].operands}
        if self.level == "L0":
            return names
        by_task = ("tokens", "parameter") if call.form.kernel in TILES else ()
        return {name for name in names if call.form.operands[name].kind in by_task}

    def tasks(self, call: Call) -> list[tuple[int | None, slice | None]]:
        """Each dump's task and token rows."""
        if self.level == "L0":
            return [(None, None)]
        tokens, tile = count_tokens(call), TILES[call.form.kernel]
        chosen = self.choices["task"] or range(max(1, count_blocks(tokens, tile)))
        return [(task, slice(min(task * tile, tokens), min((task + 1) * tile, tokens))) for task in chosen]


def _operands(call: Call) -> set[str]:
    return {*call.inputs, *call.outputs, *(operand.name for operand in call.form.returns)}


def count_tokens(call: Call) -> int:
    return next(v.shape[0] for name, v in call.inputs.items() if call.form.operands[name].kind == "tokens")
