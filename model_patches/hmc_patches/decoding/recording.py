"""Runs the model's own forward for one step, and makes a program of it.

Each unit is tried as stages. One that cannot be is called instead, now and at every later step.
"""

import functools
from collections import Counter
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from hmc_kernels._interface import MoeFfn, NoStageError, Recorder, StageList, running, storage_of
from hmc_patches.compat.accelerate import WRAPPING
from hmc_patches.compat.torch import CHILDREN, COMPILED_CALL, own_children, without_hooks
from hmc_patches.compat.transformers import CACHE_NAMES
from hmc_patches.core.copies import shallow_clone
from hmc_patches.core.forwards import globals_of, with_globals
from hmc_patches.core.state import KIND, Forward, UnsupportedError, patch_of
from hmc_patches.core.swap import stock_class
from hmc_patches.decoding import attention, sparse, states
from hmc_patches.decoding.cache import RecordedCache
from hmc_patches.decoding.guard import PRIMITIVES, ModelGuard
from hmc_patches.decoding.masks import DenseMask, Mask, Padding, makes_a_mask
from hmc_patches.decoding.program import Part, Program, Run, Slot, leaves, map_leaves, show_routes
from hmc_patches.decoding.step import COPIED, Argument, Placeholder, Step, UnfitStepError
from hmc_patches.decoding.units import Unit, is_container, is_foreign, own_tensors, unit_reason, walk
from hmc_patches.families.architectures import SPARSE
from hmc_patches.families.specs import Indexer, V4Part
from hmc_patches.modules.sparse import v4_model

#: These are the user's to see, and no reason to call a unit.
_PASSED_ON = (UnfitStepError, FloatingPointError, MemoryError)
#: A container, its clone, and the attributes that the clone began with.
_Cloned = tuple[nn.Module, nn.Module, dict[str, object]]
#: V4's attention does their work.
_COMPRESSORS = (V4Part("compressor"), V4Part("indexer"))


def _clone(module: nn.Module, forward: Forward, **changes: object) -> Any:
    """No hook sees its call."""
    changes |= without_hooks() | {"forward": forward}
    return shallow_clone(module, type(module), changes, (*WRAPPING, COMPILED_CALL))


def _with_stages(module: nn.Module) -> nn.Module:
    """The module, or a clone in which all that reads the cache has stages of its own."""
    children = {name: child and _with_stages(child) for name, child in own_children(module).items()}
    stock, patch, changes = stock_class(module), patch_of(module), dict[str, object]()
    row, forward = SPARSE.get(stock.__name__), type(module).forward
    if patch is None or not vars(module)[KIND].endswith("attention") or row in _COMPRESSORS:
        if all(children[name] is child for name, child in own_children(module).items()):
            return module
    elif vars(module)[KIND] == "linear_attention":
        forward = functools.partial(states.forward, patch)
    elif isinstance(row, V4Part | Indexer):
        forward = sparse.index_tokens if isinstance(row, Indexer) else sparse.attend_v4
    else:
        forward, changes = attention.members(module, stock, patch)
    clone = shallow_clone(module, type(module), {CHILDREN: children, **changes})

    def call(*args: Any, **kwargs: Any) -> Any:
        with running(module):  # for the names in dumps
            return forward(clone, *args, **kwargs)

    return _clone(clone, call)


def _describe(error: Exception) -> str:
    if isinstance(error, NoStageError | UnsupportedError):
        return str(error)
    return (
        f"recording it failed with {type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
    )


def _same_bits(got: Tensor, want: Tensor) -> bool:
    return bool(((got == want) | (got.isnan() & want.isnan())).all())


class Recording:
    """
    Attributes:
        refusal: Why no program can be made of it.
    """

    def __init__(self, model: nn.Module, backend: str, step: Step) -> None:
        self._model, self._step, self._recorder = model, step, Recorder(backend)
        self._cache = RecordedCache(self._recorder, step)
        self._parts: list[Part] = []
        self._masks: list[Mask] = []
        self._stand_ins: dict[int, Placeholder] = {}  # by the id of a tensor
        self._needed: list[tuple[Tensor, int]] = []
        self._called_results: dict[Slot, Tensor] = {}
        self._owners: dict[int, nn.Module] = {}
        self._containers: list[_Cloned] = []
        self._has_effects, self._output = False, None

    @property
    def refusal(self) -> str | None:
        return self._recorder.refusal

    def run(self) -> Any:
        """The step's output. None if it has been refused before anything happened."""
        recorder, arguments = self._recorder, dict(self._step.arguments)
        for name, value in arguments.items():
            if name in CACHE_NAMES and value is not None:
                arguments[name] = self._cache
            elif name in COPIED and value is not None:
                self._cache.step_sources.append(source := Argument(name, value))
                source.prepare(self._step, recorder.variables)
                arguments[name] = recorder.add_input(source.tensor)
            elif isinstance(value, Tensor):
                arguments[name] = Padding()
        try:
            forward = self._container(self._model, "").forward
            with recorder.recording():
                output = forward(**arguments)
                self._close_part()
                self._output = self._template(output)
        except Exception as error:
            if self._has_effects or isinstance(error, _PASSED_ON):
                raise
            recorder.refuse(_describe(error))
            return None
        finally:
            containers, self._containers = self._containers, []  # their clones hold this recording
        self._pass_on_attributes(containers)
        return map_leaves(self._own, output)

    def _container(self, module: nn.Module, prefix: str) -> Any:
        children: dict[str, Any] = dict(own_children(module))
        for name, child in children.items():
            if child is not None and is_container(child):
                children[name] = self._container(child, f"{prefix}{name}.")
            elif child is not None:
                unit = Unit(prefix + name, child, isinstance(module, nn.ModuleList))
                children[name] = _clone(
                    child, functools.partial(self._unit, unit), gradient_checkpointing=False
                )
        clone, stock = shallow_clone(module, type(module), {CHILDREN: children}), stock_class(module)
        if isinstance(module, nn.ModuleList):
            return clone
        if is_foreign(stock.forward):
            raise NoStageError("its forward is not transformers'")
        functions = {name: value for name, value in globals_of(stock).items() if makes_a_mask(name)}
        if patch_of(module) and SPARSE.get(stock.__name__) == V4Part("model"):
            functions |= v4_model.mask_functions(module)
        forward = with_globals(
            stock.forward, {name: functools.partial(self._mask, name, f) for name, f in functions.items()}
        )
        self._containers.append((module, clone, dict(vars(clone))))
        return _clone(clone, MethodType(forward, clone))

    def _pass_on_attributes(self, containers: list[_Cloned]) -> None:
        """What a forward has stored on a clone belongs to its container, and a launch would not store it."""
        for module, clone, before in containers:
            for name in (
                name for name, value in vars(clone).items() if before.get(name, before) is not value
            ):
                setattr(module, name, map_leaves(self._own, vars(clone)[name]))
                self._recorder.refuse(f"it stores {name} on itself")

    def _own(self, leaf: Any) -> Any:
        """For a value that leaves the recording."""
        found = self._real(leaf)
        return found.clone() if found is leaf and isinstance(leaf, Tensor) else found

    def _mask(self, name: str, function: Forward, **arguments: Any) -> Any:
        cache, recorder, step = self._cache, self._recorder, self._step
        if not isinstance(
            arguments.get("attention_mask"), Padding if step.attention_mask is not None else type(None)
        ):
            raise NoStageError("it changes the attention mask")
        with recorder.paused():
            self._masks.append(mask := Mask(function, arguments))
            step.values[mask] = mask.make(step)
            if DenseMask.takes(mask):
                cache.masks[mask] = DenseMask(mask, recorder, step)
                cache.step_sources.append(cache.masks[mask])
            if name != "create_compression_mask":
                return mask
            counts = cache.counts()
            if not torch.equal(counts, step.values[mask][:, -counts.shape[1] :]):
                raise NoStageError("it counts its tokens in another way than we know")
        self._stand_ins[id(counts)] = mask
        return counts

    def _real(self, leaf: Any) -> Any:
        leaf = stand_in if isinstance(stand_in := self._stand_ins.get(id(leaf)), Mask) else leaf
        return leaf.real(self._step) if isinstance(leaf, Placeholder) else leaf

    def _slot(self, tensor: Tensor) -> Placeholder:
        self._needed.append((tensor, len(self._recorder.launches)))
        return self._stand_ins.setdefault(id(tensor), Slot(tensor))

    def _template(self, value: Any) -> Any:
        """What stands for a value at later steps."""

        def stand_in(leaf: Any) -> Any:
            if (
                isinstance(leaf, Tensor)
                and self._recorder.knows(leaf)
                and storage_of(leaf) not in self._owners
            ):
                return self._slot(leaf)
            if isinstance(leaf, RecordedCache):
                return _CACHE
            if not isinstance(leaf, (Placeholder, *PRIMITIVES)):
                self._recorder.refuse(f"its layers pass a {type(leaf).__name__} that no stage has made")
            return leaf

        return map_leaves(stand_in, value)

    def _close_part(self) -> None:
        first, last = self._parts[-1].stages.stop if self._parts else 0, len(self._recorder.launches)
        launches = self._recorder.launches[first:]
        if any(storage_of(x) in self._owners for launch in launches for x in launch.pointers.values()):
            self._recorder.refuse("it reads a weight outside that weight's module")
        if last > first:
            self._parts.append(Part(range(first, last)))

    def _unit(self, unit: Unit, *args: Any, **kwargs: Any) -> Any:
        self._close_part()
        recorder, first = self._recorder, len(self._recorder.launches)
        part = Part(range(first, first), unit, self._template((args, kwargs)))
        self._parts.append(part)
        with recorder.paused():
            part.shown = unit_reason(unit.module)
        part.reason = self.refusal or part.shown
        if part.reason is None:
            try:
                results = self._as_stages(part, unit, args, kwargs)
            except Exception as error:
                if isinstance(error, _PASSED_ON):
                    raise
                part.reason = _describe(error)
        if part.reason is not None:
            results = self._call(unit, args, kwargs)
        part.results = self._template(results)
        if part.reason is not None:
            with recorder.paused():
                slots = (slot for slot in leaves(part.results) if isinstance(slot, Slot))
                self._called_results |= {slot: slot.tensor.clone() for slot in slots}
        return results

    def _as_stages(self, part: Part, unit: Unit, args: Any, kwargs: Any) -> Any:
        recorder, sources = self._recorder, self._cache.sources
        owners = {
            storage_of(x): module
            for module in unit.module.modules()
            for x in own_tensors(module)
            if x.numel()
        }
        self._owners |= owners
        recorder.weights = set(owners)
        sources.clear()
        with recorder.attempt():
            results = _with_stages(unit.module)(*args, **kwargs)
        part.stages, part.sources = range(part.stages.start, len(recorder.launches)), sources.copy()
        for call, _ in recorder.calls[part.stages.start :]:
            if isinstance(call, MoeFfn):
                stack = call.down if isinstance(call.down, Tensor) else call.down.qdata
                if experts := owners.get(storage_of(stack)):
                    part.routes.append((experts, Slot(call.indices)))
        self._has_effects |= bool(sources)
        with recorder.paused():
            for source in sources:
                source.commit(self._step)
            show_routes(part.routes, self._step)
        return results

    def _call(self, unit: Unit, args: Any, kwargs: Any) -> Any:
        def taken(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return self._recorder.add_result(leaf.clone(memory_format=torch.contiguous_format))

        self._has_effects |= unit.is_layer
        with self._recorder.paused():
            args, kwargs = map_leaves(self._own, (args, kwargs))
            try:
                return map_leaves(taken, unit.module(*args, **kwargs))
            except Exception:
                self._has_effects = True  # the error is the unit's own
                raise

    def program(self) -> Program:
        """Raises `NoStageError` unless it gives the recorded step's output again."""
        recorder, parts, cache = self._recorder, self._parts, self._cache
        layers = [part for part in parts if part.unit and part.unit.is_layer]
        if reason := self.refusal or (
            layers and all(part.reason for part in layers) and f"in each layer, {layers[0].reason}"
        ):
            raise NoStageError(reason)
        routes = [ids for part in parts for _, ids in part.routes]
        slots = [*(slot for slot in self._stand_ins.values() if isinstance(slot, Slot)), *routes]
        want = [slot.tensor.clone() for slot in leaves(self._output) if isinstance(slot, Slot)]
        stages = StageList(
            recorder, [*self._needed, *((ids.tensor, len(recorder.launches)) for ids in routes)]
        )
        views = Counter(storage_of(slot.tensor) for slot in slots)
        for slot in slots:
            slot.is_fixed = storage_of(slot.tensor) in stages.touched or views[storage_of(slot.tensor)] > 1
            slot.tensor = stages.placed(slot.tensor)
        containers = [unit.module for unit in walk(self._model) if is_container(unit.module)]
        called = [
            module for part in parts if part.unit and part.reason for module in part.unit.module.modules()
        ]
        guard = ModelGuard(self._model, containers, called)
        program = Program(stages, parts, cache.step_sources, self._masks, self._output, guard)
        self._probe(program, want)
        return program

    def _probe(self, program: Program, want: list[Tensor]) -> None:
        """The launch writes the same rows of the cache again, so it changes nothing."""
        masks = self._cache.masks.values()
        for mask in masks:
            mask.prepare(self._step, program.stages.variables)
        with self._recorder.rewriting():
            for run in program.runs:
                if isinstance(run, Run):
                    program.stages.launch(run.stages)
                    continue
                for slot in (slot for slot in leaves(run.results) if isinstance(slot, Slot)):
                    slot.fill(self._step, self._called_results[slot])
        got = [slot.tensor for slot in leaves(self._output) if isinstance(slot, Slot)]
        if not (all(map(_same_bits, got, want)) and all(mask.settle(self._step) for mask in masks)):
            raise NoStageError("the launch does not give what the model's own forward gave")


class _Cache(Placeholder):
    def real(self, step: Step) -> Any:
        return step.cache


_CACHE = _Cache()
