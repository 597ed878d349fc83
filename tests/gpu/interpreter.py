"""Makes Triton's interpreter quicker, and lets it see faults that only a GPU would show.

It reaches into the interpreter of Triton 3.5 to 3.9.
"""

import dataclasses
import functools
import os
import zlib

import numpy as np
import pytest
import torch

from hmc_kernels._backends.triton import load
from hmc_kernels._core.records import tensors_in

#: Set this to interpret the tests, and to compile the cases, for which CI has no time.
EVERYTHING = "HMC_TRITON_EVERYTHING"
#: For a module whose Triton kernels take every call: the reference would pass its tests too.
NO_FALLBACK = pytest.mark.filterwarnings("error:.*instead of triton")


def _is_hurried(backend):
    return backend == "triton" and not torch.cuda.is_available() and not os.environ.get(EVERYTHING)


def interpret_only_if(backend, condition):
    """For a test with many parameters, of which the interpreter has time for a few."""
    if _is_hurried(backend) and not condition:
        pytest.skip(f"too slow for Triton's interpreter: set {EVERYTHING}=1")


def interpret_one_in(count):
    """Under `given`: the interpreter takes the first example, and about this share of the others."""

    def decorate(test):
        first = {}

        @functools.wraps(test)
        def run(backend, **drawn):
            number = zlib.crc32(repr(drawn).encode())
            if not _is_hurried(backend) or number == first.setdefault(backend, number) or number % count == 0:
                test(backend, **drawn)

        return run

    return decorate


def _remember(function, key):
    known = {}

    def run(argument):
        if (own := key(argument)) not in known:
            known[own] = function(argument)
        return known[own]

    return run


@functools.cache
def quicken():
    """It patches the whole language for each call of a helper, and rebuilds shapes for each operation."""
    import triton
    from triton.language import core
    from triton.runtime import interpreter

    if not triton.knobs.runtime.interpret:
        return
    load()  # it mends older interpreters
    np.seterr(all="ignore")  # masked lanes compute with anything
    patch = _remember(interpreter._patch_lang, lambda function: function.__module__)

    def call(helper, *args, **kwargs):
        patch(helper.fn)
        return helper.rewrite()(*args, **kwargs)

    def sizes(shape):
        return tuple([getattr(size, "value", size) for size in shape])

    new_block, new_tensor = core.block_type.__init__, core.tensor.__init__

    def members(kind, initialize, *args):
        initialize(made := object.__new__(kind), *args)
        return vars(made)

    block = _remember(
        lambda args: members(core.block_type, new_block, *args), lambda a: (a[0].name, sizes(a[1]))
    )
    tensor = _remember(lambda kind: members(core.tensor, new_tensor, None, kind), lambda kind: kind.name)
    core.block_type.__init__ = lambda self, *args: vars(self).update(block(args))
    core.tensor.__init__ = lambda self, handle, type: vars(self).update(tensor(type), handle=handle)
    interpreter.InterpretedFunction.__call__ = call
    interpreter._get_np_dtype = _remember(interpreter._get_np_dtype, lambda kind: kind.name)
    builder = (
        interpreter.interpreter_builder
    )  # it builds assertions on each integer operation, and skips them
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def watch_memory(monkeypatch):
    """A stray address fails its launch. The returned set collects races, which the interpreter hides."""
    from triton.runtime import interpreter

    from hmc_kernels._backends.triton import launch

    builder, start, faults = interpreter.interpreter_builder, launch.launch, set()
    bounds, reads, writes = [], [], []

    def note(log, pointers, mask):
        addresses = pointers.data[np.broadcast_to(np.asarray(mask.data) != 0, pointers.data.shape)].astype(
            np.int64
        )
        assert sum((low <= addresses) & (addresses < high) for low, high in bounds).all(), "stray address"
        log.append(addresses)

    def watched(kernel, grid, *args, **constants):
        reach = {
            t: sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))
            for t in tensors_in(args)
        }
        bounds[:] = [(t.data_ptr(), t.data_ptr() + (last + 1) * t.itemsize) for t, last in reach.items()]
        reads[:], writes[:] = ([np.empty(0, np.int64)] for _ in range(2))
        start(kernel, grid, *args, **constants)
        read, written = np.hstack(reads), np.hstack(writes)
        if len(np.unique(written)) < len(written):
            faults.add(f"{kernel.__name__} writes an address twice")
        if np.isin(read, written).any():
            faults.add(f"{kernel.__name__} reads what it writes")

    load, store = builder.create_masked_load, builder.create_masked_store
    monkeypatch.setattr(
        builder, "create_masked_load", lambda p, m, *r, **k: note(reads, p, m) or load(p, m, *r, **k)
    )
    monkeypatch.setattr(
        builder, "create_masked_store", lambda p, v, m, *r: note(writes, p, m) or store(p, v, m, *r)
    )
    monkeypatch.setattr(launch, "launch", watched)
    return faults
