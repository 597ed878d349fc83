"""The `triton` backend: kernels for CUDA GPUs. Importing this package does not import Triton."""

import importlib

import torch

from hmc_kernels._backends.device.toolkit import DeviceKernel, Toolkit, UnavailableError
from hmc_kernels._versions import release

_MODULES = (
    *("route", "moe_ffn", "mxfp8", "mhc", "indexer", "mla"),
    *("rms_norm", "rotary", "sigmoid_gate", "cross_entropy"),
)
_OLDEST_CAPABILITY = (8, 0)  # the first with bfloat16 tensor cores
_OLDEST_TRITON = "3.5"


def _check_gpus() -> None:
    """One usable GPU is enough: on an older one beside it, kernels fail to compile and fall back."""
    if torch.version.hip:
        raise UnavailableError("the Triton kernels are written for NVIDIA GPUs, and this torch is for ROCm")
    if not torch.cuda.is_available():
        raise UnavailableError("torch finds no CUDA GPU")
    best = max(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    if best < _OLDEST_CAPABILITY:
        raise UnavailableError(
            f"the Triton kernels need compute capability 8.0 (Ampere) or later, not {best[0]}.{best[1]}"
        )


def all_kernels(with_liger: bool = False) -> dict[str, DeviceKernel | str]:
    modules = (importlib.import_module(f"{__name__}.{name}") for name in _MODULES)
    own = {name: kernel for module in modules for name, kernel in module.KERNELS.items()}
    preferred = importlib.import_module(f"{__name__}.liger").load() if with_liger else {}
    return own | {name: kernel.before(own[name]) for name, kernel in preferred.items()}


def load() -> Toolkit:
    try:
        import triton
    except Exception as error:
        raise UnavailableError(f"Triton does not import ({error}): pip install 'hmc_hf[cuda]'") from error
    if release(triton.__version__) < release(_OLDEST_TRITON):
        raise UnavailableError(
            f"Triton {triton.__version__} is too old: the kernels need {_OLDEST_TRITON} "
            "or newer. Reinstall a CUDA build of torch, which brings its own"
        )
    if not triton.knobs.runtime.interpret:
        _check_gpus()
    elif release(triton.__version__) < (3, 7):
        importlib.import_module(f"{__name__}.interpreter").mend()
    from hmc_kernels._backends.triton.launch import LaunchError

    device_types = ("cuda", "cpu") if triton.knobs.runtime.interpret else ("cuda",)
    # The interpreter lacks functions that Liger's kernels call.
    return Toolkit(all_kernels(with_liger=not triton.knobs.runtime.interpret), device_types, (LaunchError,))
