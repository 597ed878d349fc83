"""Runs stock and patched one after the other, and sets each workload against its fastest stock side."""

import math
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, replace
from typing import Any

import torch

from hmc_hf import _machine
from hmc_hf._bench import boundary
from hmc_hf._bench.measure import PATCHED, Setup, limits, measure
from hmc_hf._bench.workloads import FIXED_SIZE, NEW_TOKENS
from hmc_kernels._backends.cpu import library


def _in_a_new_process(function: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
    """The function's result, or its error: one side that fails must not cost the others' results."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *args).result()
        except BrokenProcessPool:
            return {"error": "its process was killed, probably for lack of memory: try fewer --tokens"}
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}


def describe(setup: Setup) -> dict[str, Any]:
    return {
        **asdict(setup),
        "hardware": _machine.device_name(torch.device(setup.device)),
        "cpu_build": library.active().name,
        "versions": _machine.versions(),
    }


def compare(
    setup: Setup, workloads: Iterable[str], sizes: list[int], stock_sides: list[str]
) -> Iterator[dict[str, Any]]:
    """One record for each workload and size, as soon as it is measured."""
    for workload in workloads:
        fixed = NEW_TOKENS if workload == "decode" else 1
        for tokens in [fixed] if workload in FIXED_SIZE else sizes:
            sides: dict[str, dict[str, Any]] = {}
            for side in (*(boundary.STOCK_SIDES if workload == boundary.NAME else stock_sides), PATCHED):
                print(f"{workload}, {tokens} tokens, {side}: ", end="", file=sys.stderr, flush=True)
                fastest = min((other.get("seconds", math.inf) for other in sides.values()), default=math.inf)
                rival = math.inf if side == PATCHED else fastest
                sides[side] = result = _in_a_new_process(measure, setup, workload, tokens, side, rival)
                print(result.get("error") or f"{result['seconds']:.3g} s", file=sys.stderr)
            seconds = {side: result["seconds"] for side, result in sides.items() if "seconds" in result}
            ours = seconds.pop(PATCHED, None)
            baseline = min(seconds, key=seconds.__getitem__, default=None)
            record = {"workload": workload, "tokens": tokens, "sides": sides, "baseline": baseline}
            record["speedup"] = seconds[baseline] / ours if baseline and ours else None
            if sides[PATCHED].keys() & {"gflop_s", "gb_s"}:
                # Hyper-connections compute in float32 whatever the streams' dtype.
                dtype = "float32" if workload == boundary.NAME else setup.dtype
                record["limits"] = _in_a_new_process(limits, replace(setup, dtype=dtype))
            yield record
