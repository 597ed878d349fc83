"""Strict CPU emulations of torch_npu's operators, written from their documentation and their kernels' source.

They share no code with `hmc_kernels`. A call outside the documented limits raises `ContractError`, and so
does an option that is not emulated. Whatever the documentation leaves unspecified is garbage.
"""

from . import attention, dense, indexer, matmul, mhc, moe, quantization  # noqa: F401
from .common import CHIPS, ContractError, calls, chip, reset
from .dispatch import NeedsKeywords, register
from .quantization import QUANTIZERS

__all__ = ["CHIPS", "QUANTIZERS", "ContractError", "NeedsKeywords", "calls", "chip", "register", "reset"]
