"""Saves the calls that a selection takes."""

import warnings
from collections import defaultdict
from typing import Any

from torch import nn

from hmc_kernels._core.observers import Run
from hmc_kernels._diagnostics.calls import NamedCall
from hmc_kernels._diagnostics.dumps.folder import Folder, NotSavedError
from hmc_kernels._diagnostics.dumps.recorder import Recorder, Site, snapshot
from hmc_kernels._diagnostics.dumps.selection import Selection, is_in_layer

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

    def record(self, site: Site, named: NamedCall[Any], run: Run) -> str | None:
        selection = self._selection
        chosen = all(selection.takes(name, getattr(site, name)) for name in _BY_SITE)
        if not (names := selection.operands(named) if chosen else set()):
            return run()
        stages = selection.stages(named)
        found = {name: [getattr(site, name)] for name in _BY_SITE} | {"stage": stages, "operand": list(names)}
        for name, values in found.items():
            self._matched[name].update(values)
        if self.skipped:
            self.skipped += 1
            return run()
        inputs = {name: operand for name, operand in named.inputs.items() if name in names}
        try:
            if selection.level == "L0":
                self.folder.require_room_for([operand.value for operand in inputs.values()])
            before = {name: snapshot(named, name, operand) for name, operand in inputs.items()}
        except NotSavedError as why:
            self._stop(site, why)
            return run()
        fallback = run()
        try:
            for task, rows in selection.tasks(named):
                self.save(site, named, fallback, before, names, stages, task, rows)
        except NotSavedError as why:
            self._stop(site, why)
        return fallback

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
