"""`x * sigmoid(gate)` inside a stock forward: on an attention's output, and on a shared expert's.

The forward keeps its own code. Its `sigmoid` returns a stand-in, and multiplying by that calls our operator.
"""

import ast
import functools
import inspect
import textwrap
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.nn import functional

from hmc_kernels._interface import SigmoidGate
from hmc_patches.core import probe
from hmc_patches.core.copies import Members, ModuleClass
from hmc_patches.core.forwards import globals_of, uses, with_globals
from hmc_patches.core.state import Forward, Patch, Probed, is_fused_elementwise, is_readable
from hmc_patches.core.swap import check_swappable, stock_class

#: Below this many values, torch's two operators take less time than checking our one.
_LEAST_VALUES = 1 << 16


class _Sigmoid:
    def __init__(self, gate: Tensor, backend: str) -> None:
        self._gate, self._backend = gate, backend

    def __mul__(self, x: object) -> object:
        gate = self._gate
        if isinstance(x, _Sigmoid):
            x = x._gate.sigmoid()
        if isinstance(x, Tensor) and x.numel() >= _LEAST_VALUES and is_readable(x) and is_readable(gate):
            fits = gate.shape in (x.shape, (*x.shape[:-1], 1)) and (x.dtype, x.device) == (
                gate.dtype,
                gate.device,
            )
            if fits and is_fused_elementwise(SigmoidGate.name, self._backend, x):
                return SigmoidGate(x=x, gate=gate).apply(self._backend).y
        return gate.sigmoid() * x  # type: ignore[operator]

    __rmul__ = __mul__


def _sigmoid(backend: str, gate: Tensor) -> Tensor | _Sigmoid:
    return gate.sigmoid() if torch.compiler.is_compiling() else _Sigmoid(gate, backend)


def _attributes(stock: ModuleClass) -> dict[str, set[str]]:
    """All that the forward takes from each of torch's modules whose `sigmoid` it only multiplies by."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(stock.forward)))))
    except OSError:
        return {}
    products = (node for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult))
    factors = (side for node in products for side in (node.left, node.right))
    multiplied = [f.func for f in factors if isinstance(f, ast.Call) and len(f.args) == 1 and not f.keywords]
    found = {}
    for name in (name for name, value in globals_of(stock).items() if value is torch or value is functional):
        mentions = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
        taken = [node for node in nodes if isinstance(node, ast.Attribute) and node.value in mentions]
        sigmoids = [node for node in taken if node.attr == "sigmoid"]
        if sigmoids and len(taken) == len(mentions) and all(node in multiplied for node in sigmoids):
            found[name] = {node.attr for node in taken}
    return found


def fused_gates(stock: ModuleClass, backend: str) -> Members:
    """The names to rebind in its forward. There are none if it has no such gate."""
    sigmoid, own = functools.partial(_sigmoid, backend), globals_of(stock)
    return {
        name: SimpleNamespace(
            **{member: getattr(own[name], member) for member in members} | {"sigmoid": sigmoid}
        )
        for name, members in (_attributes(stock) if uses(stock, "sigmoid") else {}).items()
    }


def recognises(module: nn.Module) -> bool:
    """A block with a gated shared expert."""
    return uses(stock_class(module), "shared_expert_gate")


def build(stock: ModuleClass, patch: Patch) -> Forward:
    return with_globals(stock.forward, fused_gates(stock, patch.backend))


def plan(module: nn.Module, backend: str, probed: Probed) -> Patch:
    check_swappable(module)
    if (stock := stock_class(module)) not in probed:
        if not fused_gates(stock, backend):
            raise probe.changed("it gates its shared expert in a way that we do not know")
        build(stock, Patch(backend))
        probed[stock] = Patch(backend)
    return probed[stock]
