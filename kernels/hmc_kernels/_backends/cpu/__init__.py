"""The `cpu` backend: the C++ megakernels."""

import importlib
import pkgutil
from collections.abc import Sequence

import torch
from torch import Tensor

from hmc_kernels._backends.cpu import launchers, library, pool
from hmc_kernels._backends.cpu.api import DTYPES
from hmc_kernels._backends.cpu.launch import describe
from hmc_kernels._compat import cpu_capabilities
from hmc_kernels._core.binding import BoundLaunch
from hmc_kernels._core.dispatch import Backend
from hmc_kernels._core.kernel import KERNELS, Kernel, Matmul, Out

for _module in pkgutil.iter_modules(launchers.__path__):
    importlib.import_module(f"{launchers.__name__}.{_module.name}")


class CpuBackend(Backend):
    empty = pool.Pool()

    def unsupported_reason(self, device_type: str, dtype: torch.dtype) -> str | None:
        if device_type != "cpu":
            return f"the tensors are on {device_type}"
        if dtype not in DTYPES:
            return f"the CPU kernels take bfloat16, float16 and float32, not {dtype}"
        return library.active().unsupported_reason

    def slower(self, dtype: torch.dtype, matmul: Matmul) -> str | None:
        if library.active().name == "portable":
            return "torch's matmul is tuned for this processor, and the portable build's is not"
        capabilities = cpu_capabilities()
        unit = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}.get(dtype)
        if matmul != "few" and unit and capabilities.get(unit):
            return "torch's matmul drives this processor's AMX unit, and ours does not"
        native = {
            torch.bfloat16: library.active().name == "avx512_bf16",
            torch.float16: capabilities.get("avx512_fp16"),
        }
        if matmul == "dense" and native.get(dtype, True):
            return f"torch's dense matmul is as fast as ours in {dtype} on this processor"
        return None

    def has_kernel(self, name: str) -> bool:
        return KERNELS[name] in describe.registry

    def run(self, call: Kernel[Out], out: Out) -> None:
        describe(call, out).run()

    def bind(
        self, call: Kernel[Out], out: Out, changing: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> BoundLaunch | None:
        launch, addresses = describe(call, out), [tensor.data_ptr() for tensor in changing]
        fixed = {weight.untyped_storage().data_ptr() for weight in weights}
        if any(tensor.untyped_storage().data_ptr() in fixed for tensor in changing):
            return None  # a pointer into that storage could stand for either
        pointers = {
            word: tensor.data_ptr()
            for word, tensor in launch.pointers.items()
            if tensor.untyped_storage().data_ptr() not in fixed
        }
        if set(pointers.values()) != set(addresses) or len(set(addresses)) < len(addresses):
            return None
        places = tuple((word, addresses.index(address)) for word, address in pointers.items())
        return BoundLaunch(library, launch.entry, launch.words, places)
