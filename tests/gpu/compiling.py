"""Compiles the Triton kernels ahead of time, with no GPU, as calls at real sizes would.

    python -m tests.gpu.compiling cases_experts [--targets 80 90 100] [--match TEXT] [--resources]

A module of cases has `CASES`, which maps a name to a function of one argument, `gpu`. That runs a kernel's
call: `gpu.run(Route(logits=...))`. A case runs once for each target with "meta" as the default device, so
`torch.empty(8192, 4096)` costs nothing, and a kernel that reads a value on the host fails.
`launch.properties` describes the target, and so does `gpu.properties`, for a case that is only worth its time
on some. Each distinct launch is compiled as Triton's JIT would specialise it, and must fit the target's
shared memory. A call that has an `unsupported_reason` is an error, and so is one whose self-check would
launch another binary than it does.

Each kernel that a module of cases reaches is listed on a line of the output, which starts with its name.
"""

import argparse
import importlib
import os
import re
import subprocess
import tempfile
import time
from unittest import mock

import torch

from hmc_kernels._backends.triton import all_kernels
from hmc_kernels._core import dispatch
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.records import map_tensors
from hmc_kernels._core.strides import EMPTY
from hmc_kernels._ops.moe_ffn import MoeCall

#: Shared memory for one program, and processors: A100, RTX 3090, H100, B200 and RTX 5090.
TARGETS = {80: (166912, 108), 86: (101376, 82), 90: (232448, 132), 100: (232448, 148), 120: (101376, 170)}
USUAL_TARGETS = (80, 90, 100)
TENSOR_MEMORY_COLUMNS = 512


def name_of(kernel):
    return f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"


def resources(compiled):
    """Registers for each thread, and the bytes of stack to which they spill."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return re.search(r"REG:\d+ STACK:\d+", subprocess.check_output(command, text=True))[0]


def sample_of(call, out):
    """The self-check's call, without values. Drawing them, and a forward pass on them, would take seconds."""
    with (
        mock.patch.object(Draw, "_normal", lambda self, *shape: torch.empty(shape)),
        mock.patch.object(MoeCall, "_forward"),
        torch.device("cpu"),
    ):
        sample = call.sample(out, Draw())
    return map_tensors(lambda tensor: tensor.to("meta"), sample)


class Compiler:
    """Stands in for one GPU and its driver. `compiled` holds what Triton made of each distinct launch."""

    def __init__(self, capability, show_resources=False):
        from triton.backends.compiler import GPUTarget

        from hmc_kernels._backends.triton.launch import Properties

        self.target, self.show_resources = GPUTarget("cuda", capability, 32), show_resources
        self.properties = Properties(*TARGETS[capability], capability)
        self.kernels = all_kernels()
        self.compiled, self.launched, self.spilled = {}, {}, []

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch

    def get_current_stream(self, device):
        return 0

    def launch(self, kernel, grid, *args, **constants):
        from hmc_kernels._backends.triton.launch import GRID_LIMITS

        name = name_of(kernel)
        assert all(size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=False)), (name, grid)
        if 0 in grid:
            return
        start = time.perf_counter()
        # A meta tensor's address is its offset, so its alignment is a real one's.
        compiled = kernel.run(*args, grid=grid, warmup=True, **constants)
        self.launched[compiled.hash] = name
        if compiled.hash in self.compiled:
            return
        self.compiled[compiled.hash], shared = compiled, compiled.metadata.shared
        usage = resources(compiled) if self.show_resources else ""
        if self.show_resources and not usage.endswith("STACK:0"):
            self.spilled.append(f"{name} for sm_{self.target.arch}")
        print(f"{name} sm_{self.target.arch} shared:{shared} {usage} {time.perf_counter() - start:.1f}s")
        assert shared <= self.properties.shared_memory, f"{name} needs {shared} bytes of shared memory"
        assert (compiled.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, f"{name} exceeds tensor memory"

    def _binaries(self, call, out):
        kernel, self.launched = self.kernels[call.name], {}
        assert not (reason := kernel.unsupported_reason(call, out)), reason
        kernel.run(call, out)
        return self.launched

    def run(self, call, out=None, needs=()):
        """Without `out`, the outputs are those that the operator would make."""
        out = out or call.outputs(EMPTY, needs)
        binaries, checked = self._binaries(call, out), self._binaries(*sample_of(call, out))
        unchecked = [name for key, name in binaries.items() if key not in checked]
        assert not unchecked, f"the self-check of {call.name} runs another binary of {unchecked}"
        return out

    def compile(self, case):
        import triton

        from hmc_kernels._backends.triton import launch

        triton.runtime.driver.set_active(self)
        launch.launch, launch.properties = self.launch, lambda device: self.properties
        dispatch.served_by = lambda like: "triton"
        with torch.device("meta"):
            case(self)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("modules", nargs="+")
    parser.add_argument("--targets", nargs="+", type=int, choices=TARGETS, default=USUAL_TARGETS)
    parser.add_argument("--match", default="", help="only the cases with this in their names")
    parser.add_argument("--resources", action="store_true", help="show registers, and fail if any spill")
    options = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it at import
    spilled = []
    for capability in options.targets:
        compiler = Compiler(capability, options.resources)
        for module in options.modules:
            for name, case in importlib.import_module(f"tests.gpu.{module}").CASES.items():
                if options.match in name:
                    print(f"# {name}", flush=True)
                    compiler.compile(case)
        spilled += compiler.spilled
    assert not spilled, f"registers spill in {spilled}"


if __name__ == "__main__":
    main()
