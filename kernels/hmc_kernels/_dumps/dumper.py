"""Saves the calls that a selection takes."""

import warnings
from collections import defaultdict
from typing import Any

from torch import nn

from hmc_kernels._dumps.arguments import Call
from hmc_kernels._dumps.folder import Folder, NotSavedError
from hmc_kernels._dumps.recorder import Recorder, Run, Site
from hmc_kernels._dumps.selection import Selection, is_in_layer
from hmc_kernels._dumps.values import on_host, size_of

_BY_SITE = ("layer", "kernel", "direction", "invocation")


class Dumper(Recorder):
    """
    Attributes:
        skipped: The calls that matched and were not saved in full, because saving had stopped.
    """

    def __init__(self, model: nn.Module | None, folder: Folder, selection: Selection) -> None:
        super().__init__(model, folder)
        self.skipped, self._selection = 0, selection
        self._matched: defaultdict[str, set[Any]] = defaultdict(set)

    def _stop(self, site: Site, why: NotSavedError) -> None:
        self.skipped += 1
        message = f"hmc_hf.dump stops after {len(self.folder.paths)} files, and does not save {site}: {why}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def observe(self, site: Site, call: Call, run: Run) -> None:
        selection = self._selection
        chosen = all(selection.takes(name, getattr(site, name)) for name in _BY_SITE)
        if not (names := selection.operands(call) if chosen else set()):
            run()
            return
        stages = selection.stages(call)
        found = {name: [getattr(site, name)] for name in _BY_SITE} | {"stage": stages, "operand": list(names)}
        for name, values in found.items():
            self._matched[name].update(values)
        if self.skipped:
            self.skipped += 1
            run()
            return
        inputs = {name: value for name, value in call.inputs.items() if name in names}
        try:
            if selection.level == "L0":
                self.folder.require_room(sum(map(size_of, inputs.values())))
        except NotSavedError as why:
            self._stop(site, why)
            run()
            return
        before = {name: on_host(value, call.form.operands[name].shared) for name, value in inputs.items()}
        fallback = run()
        try:
            for task, rows in selection.tasks(call):
                self.save(site, call, fallback, before, names, stages, task, rows)
        except NotSavedError as why:
            self._stop(site, why)

    def shortfall(self) -> str | None:
        """What was asked for and never came."""
        if not self.counts:
            return "saved nothing, since no kernel of hmc_hf ran. Is the model patched?"
        ran: defaultdict[str, int] = defaultdict(int)
        for (_, kernel, direction), count in self.counts.items():
            ran[f"{kernel} {direction}"] = max(ran[f"{kernel} {direction}"], count)
        seen = ", ".join(f"{name} ({count})" for name, count in sorted(ran.items()))
        seen = f"These ran, with their most invocations in one module: {seen}."
        if self._selection.choices["layer"]:
            seen += " Calls from compiled code have no layer."
        choices = {name: values for name, values in self._selection.choices.items() if name != "task"}
        if not self._matched:
            return f"saved nothing, since no call matched {_listed(choices)}. {seen}"

        def came(name: str, value: Any) -> bool:
            matched = self._matched[name]
            return any(is_in_layer(m, value) for m in matched) if name == "layer" else value in matched

        missed = _listed({name: [v for v in values if not came(name, v)] for name, values in choices.items()})
        return f"found no matching call with {missed}. {seen}" if missed else None


def _listed(choices: dict[str, Any]) -> str:
    return ", ".join(f"{name}={list(values)}" for name, values in choices.items() if values)
