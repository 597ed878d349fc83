"""Gates: the projection stays as the family has it, and `route` does the rest."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hmc_kernels import Routing
from hmc_kernels._interface import FLOATS, Route, apply_and_bind, launch_bound, multicore
from hmc_patches.compat.torch import own_children
from hmc_patches.core import probe
from hmc_patches.core.children import child_unsupported_reason
from hmc_patches.core.copies import ModuleClass
from hmc_patches.core.forwards import require_parameters
from hmc_patches.core.state import (
    Forward,
    Patch,
    Probed,
    global_unsupported_reason,
    make,
    needs_stock,
    warn_stock,
)
from hmc_patches.core.swap import stock_class, swappable_row
from hmc_patches.families.moe import GATES
from hmc_patches.families.specs import Gate, resolve
from hmc_patches.modules.linears import project

_PROBE_TOKENS = 48
#: Under router replay, a gate's attribute [2, T, K]: the experts of each token, and 1 where the gate chooses.
REPLAYED = "_hmc_replayed"


def recognises(module: nn.Module) -> bool:
    name = type(module).__name__
    return name in GATES or name.endswith(("Router", "MoEGate"))


def _weight(gate: nn.Module, row: Gate) -> Tensor:
    found: Any = gate
    for name in (row.child, "weight") if row.child else row.weight:
        found = getattr(found, name)
    return found


def sizes(gate: nn.Module, row: Gate) -> tuple[int, ...]:
    """Its experts, and the hidden size."""
    child = getattr(gate, row.child) if row.child else None
    return (child.out_features, child.in_features) if child else _weight(gate, row).shape


def _project(gate: Any, row: Gate, backend: str, x: Tensor) -> Tensor:
    weight = _weight(gate, row)
    if row.project_in == "float32":
        x = x.float()
    elif row.project_in == "weight" and weight.dtype in FLOATS:
        x = x.to(weight.dtype)
    if row.child:
        return getattr(gate, row.child)(x)
    bias = gate.bias if row.has_logit_bias else None
    return project(gate, x, weight, bias, backend, widen=row.project_in == "float32")


def _logits(gate: nn.Module, row: Gate, backend: str, x: Tensor) -> Tensor:
    if row.autocast or x.is_meta:
        logits = _project(gate, row, backend, x)
    else:
        with torch.autocast(x.device.type, enabled=False):
            logits = _project(gate, row, backend, x)
    if row.float_logits:
        logits = logits.float()
    if row.multiplier:
        logits = logits * getattr(gate, row.multiplier)
    if row.cap and (cap := getattr(gate, row.cap)) > 0:
        logits = torch.tanh(logits / cap) * cap
    return logits


def _routing(gate: Any, row: Gate) -> Routing:
    return make(Routing, top_k=gate.top_k, **resolve(row.routing, gate))


def _replaying(call: Route, replayed: Tensor, backend: str) -> Route:
    """The call with its choice fixed, as a hash table that has a row for each token."""
    if (tokens := len(call.logits)) != replayed.shape[1]:
        raise ValueError(f"a gate got {tokens} tokens, but routing is replayed for {replayed.shape[1]}")
    own = replace(call, logits=call.logits.detach()).apply(backend).indices
    numbers = torch.arange(tokens, device=own.device)
    return replace(call, bias=None, hash_table=replayed[0] + replayed[1] * own, token_ids=numbers)


def _run(
    gate: nn.Module, row: Gate, backend: str, hidden_states: Tensor, argument: Any
) -> tuple[Tensor, ...]:
    logits = _logits(gate, row, backend, hidden_states.reshape(-1, hidden_states.shape[-1]))
    bias = table = ids = None
    if row.hash_table:
        table, ids = getattr(gate, row.hash_table), argument.reshape(-1)
    elif not row.bias_if or getattr(gate, row.bias_if):
        bias = getattr(gate, row.bias) if row.bias else argument
        if isinstance(bias, nn.Module):  # it is called, because under offload its tensors are only there then
            bias = bias(logits.new_zeros(logits.shape[1]))
    dtype = {"logits": logits.dtype, "input": hidden_states.dtype, "float32": torch.float32}[
        row.weights_dtype
    ]
    routing = _routing(gate, row)
    guard, operands = (backend, routing, dtype), (logits, bias, table, ids)
    replayed = vars(gate).get(REPLAYED)
    if replayed is None and (out := launch_bound(Route, gate, guard, *operands)):
        return logits, out.weights, out.indices
    scored = logits.double() if dtype == torch.float64 else logits
    call = Route(logits=scored, bias=bias, hash_table=table, token_ids=ids, dtype=dtype, routing=routing)
    if replayed is None:
        routes = multicore.gate(call, backend) or apply_and_bind(call, backend, gate, guard, *operands)
    else:
        routes = _replaying(call, replayed.to(logits.device), backend).apply(backend)
    return logits, routes.weights, routes.indices


def unsupported_reason(gate: nn.Module) -> str | None:
    """Its other children are called as stock calls them."""
    for name in ("score_fn", "scoring_function"):
        child = own_children(gate).get(name)
        if child is not None and (reason := child_unsupported_reason(name, child)):
            return reason
    return None


def build(stock: ModuleClass, patch: Patch) -> Forward:
    row: Any = GATES[stock.__name__]

    def forward(self: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) > (row.argument is not None) or any(
            name != row.argument for name in kwargs
        ):
            return stock.forward(self, hidden_states, *args, **kwargs)  # which raises, and names the argument
        if reason := unsupported_reason(self):
            warn_stock(self, reason)
        if reason or needs_stock():
            if REPLAYED in vars(self):
                raise RuntimeError(f"routing cannot be replayed: {reason or global_unsupported_reason()}")
            return stock.forward(self, hidden_states, *args, **kwargs)
        return _run(self, row, patch.backend, hidden_states, args[0] if args else kwargs.get(row.argument))

    return forward


def _probe(module: nn.Module, row: Gate) -> None:
    experts, hidden = sizes(module, row)
    # Negative biased scores tell a group masked with -inf from one masked with 0. Where the mask is 0 they
    # would make the masked experts tie for the lead, and torch breaks ties as it likes.
    bias_mean = 1.0 if row.routing.get("group_fill") == 0 else -0.7

    def draw(name: str, tensor: Tensor) -> Tensor:
        if name == row.hash_table:
            return torch.randint(experts, (_PROBE_TOKENS, tensor.shape[1]))
        if name == "weight":
            return probe.random(experts, hidden, scale=2 * hidden**-0.5)
        return (probe.random(*tensor.shape, scale=0.3) + bias_mean).detach()

    gate = probe.randomized(module, draw)
    if row.child:  # whatever wraps the projection is called as it is, so it is not under test
        own_children(gate)[row.child] = probe.randomized(
            nn.Linear(hidden, experts, bias=False, device="meta"), draw
        )
    x = probe.random(_PROBE_TOKENS, hidden)
    argument = None
    if row.argument:
        argument = torch.arange(_PROBE_TOKENS) if row.hash_table else draw("bias", torch.empty(experts))
    # Gates with a child take a batch; some of the others take only rows.
    stock_inputs = (x[None] if row.child else x, *([argument] if row.argument else []))

    def by_expert(logits: Tensor, weights: Tensor, indices: Tensor) -> list[Tensor]:
        """The order of a token's slots is free."""
        return [logits, weights.new_zeros(logits.shape).scatter_add(1, indices, weights)]

    probe.compare(
        gate,
        lambda: by_expert(*gate.forward(*stock_inputs)),
        lambda: by_expert(*_run(gate, row, "reference", x, argument)),
        [x],
    )


def plan(module: nn.Module, backend: str, probed: Probed) -> Patch:
    stock, row = stock_class(module), swappable_row(module, GATES)
    require_parameters(stock, ["hidden_states", *filter(None, [row.argument])])
    with probe.probing():
        switches = [getattr(module, name) for name in (row.multiplier, row.cap, row.bias_if) if name]
        key = (stock, _routing(module, row), *switches, *(t.shape for t in module.parameters()))
    probe.once(probed, key, _probe, module, row)
    return Patch(backend)
