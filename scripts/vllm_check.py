"""Has vLLM's own model classes load checkpoints, on a CPU and without running them.

    python scripts/vllm_check.py FOLDER ...

It needs vLLM's Python source on the path with its `requirements/common.txt`, and none of its compiled
kernels, whose choice is stubbed out. A checkpoint passes if its loader fills every weight.
"""

import contextlib
import importlib
import os
import pkgutil
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "ERROR"}
_UNSET = 0xFF
_FOR_ACTIVATIONS = re.compile(r"(\.([qkv]|prob)_(scale|zero_point)|_input_global_scale)$")
_MOE_CHOOSER = re.compile(r"select_(?!unquantized)\w+_moe_backend")
_LINEAR_CHOOSER = re.compile(r"(choose|init)_\w+_linear_kernel")


def _vllm(module: str) -> Any:
    return importlib.import_module(f"vllm.{module}")


@contextlib.contextmanager
def _without_kernels() -> Iterator[None]:
    """Whatever a quantization method calls to choose a kernel finds one."""
    own = "vllm.model_executor.layers.quantization"
    for found in pkgutil.walk_packages(importlib.import_module(own).__path__, f"{own}.", lambda name: None):
        if "modelopt" in found.name or "compressed_tensors" in found.name:
            with contextlib.suppress(ImportError):  # some are for other devices
                importlib.import_module(found.name)
    with contextlib.ExitStack() as stack:
        for module in [one for name, one in sys.modules.items() if name.startswith(own)]:
            for name in list(vars(module)):
                kernel = mock.MagicMock(__name__="stub")
                if _MOE_CHOOSER.fullmatch(name):
                    stack.enter_context(mock.patch.object(module, name, return_value=(kernel, kernel)))
                elif _LINEAR_CHOOSER.fullmatch(name):
                    stack.enter_context(mock.patch.object(module, name, return_value=kernel))
        stack.enter_context(mock.patch("torch.cuda.Event"))
        # The CPU's DeepSeek-V4 takes every scale for one of the published format. We check the GPU's names.
        names = _vllm("models.deepseek_v4.nvidia.model")._make_deepseek_v4_weights_mapper("fp4")
        on_cpu = _vllm("models.deepseek_v4.cpu.model")
        stack.enter_context(mock.patch.object(on_cpu, "_make_deepseek_v4_weights_mapper", return_value=names))
        stack.enter_context(mock.patch.object(on_cpu.DeepseekV4ForCausalLM, "hf_to_vllm_mapper", names))
        yield


def check(folder: str) -> list[str]:
    """The weights that were not filled."""
    with mock.patch.object(
        _vllm("platforms.cpu").CpuPlatform, "check_and_update_config"
    ):  # it needs triton-cpu
        arguments = _vllm("engine.arg_utils").EngineArgs(folder, max_model_len=32, enforce_eager=True)
        config = arguments.create_engine_config()
    distributed = _vllm("distributed")
    with _vllm("config").set_current_vllm_config(config), _without_kernels():
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
            distributed.ensure_model_parallel_initialized(1, 1)
        with _vllm("utils.torch_utils").set_default_torch_dtype(config.model_config.dtype):
            model = _vllm("model_executor.model_loader.utils").initialize_model(config)
        weights = {name: one.data.flatten().view(torch.uint8) for name, one in model.named_parameters()}
        weights = {name: one for name, one in weights.items() if not _FOR_ACTIVATIONS.search(name)}
        for values in weights.values():
            values.fill_(_UNSET)
        with torch.no_grad():
            _vllm("model_executor.model_loader").get_model_loader(config.load_config).load_weights(
                model, config.model_config
            )
    return [
        name for name, values in weights.items() if len(values) and (values == _UNSET).float().mean() > 0.3
    ]


def main() -> int:
    failed = False
    for folder in sys.argv[1:]:
        try:
            fault = ", ".join(check(folder)[:4])
            fault = fault and f"not filled: {fault}"
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            fault = (
                f"{type(error).__name__} in {place.filename.rpartition('vllm/')[2]}:{place.lineno}: {error}"
            )
        print(f"{folder}: {fault[:400] or 'loads'}", flush=True)
        failed |= bool(fault)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
