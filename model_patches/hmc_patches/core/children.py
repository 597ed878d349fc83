"""Whether a parent's kernel may do the work of a child module, which is then not called."""

from collections.abc import Sequence

from torch import Tensor, nn

from hmc_patches.compat.torch import has_global_hooks, has_hooks, own_children, own_parameters
from hmc_patches.core.state import is_readable, tensor_unsupported_reason
from hmc_patches.core.swap import has_forward_override, is_subclassed
from hmc_patches.families.presets import FUNCTIONS, SCORES

#: For a child whose mathematics a kernel restates: torch's and transformers' classes that it may have.
_SHARED_CLASSES = {"act_fn": tuple(FUNCTIONS), "score_fn": tuple(SCORES), "scoring_function": ("Sigmoid",)}
#: Or how the name ends of the class that its own family defines for it.
_FAMILY_CLASSES = {
    "act_fn": "SoftcappedSwiGLU",
    "gate_softcap": "Softcap",
    "up_softcap": "Softcap",
    "input_norm": "UnweightedRMSNorm",
    "q_b_norm": "UnweightedRMSNorm",
    "o_a_proj": "GroupedLinear",
    "scorer": "IndexerScorer",
    "gated_norm": "RMSNormGated",
    "forget_gate": "ForgetGate",
}


def _is_replaced(name: str, child: nn.Module) -> bool:
    shared, ending, cls = _SHARED_CLASSES.get(name), _FAMILY_CLASSES.get(name), type(child)
    if shared is None and ending is None:
        return False
    known = cls.__name__ in (shared or ()) or (ending is not None and cls.__name__.endswith(ending))
    return not (known and cls.__module__.startswith(("torch.nn.", "transformers")))


def child_unsupported_reason(name: str, child: nn.Module) -> str | None:
    """Why the child must be called."""
    if has_hooks(child):
        return f"{name} has a hook, which the fused kernel would skip"
    if has_forward_override(child):
        return f"{name} has a forward of its own, which the fused kernel would skip"
    if _is_replaced(name, child):
        return f"{name} is a {type(child).__name__}, which the fused kernel does not compute"
    return None


def kernel_unsupported_reason(
    module: nn.Module, names: Sequence[str], tensors: Sequence[Tensor]
) -> str | None:
    """Why one kernel, reading these tensors, cannot do the work of the module and all inside it."""
    for name, tensor in zip(names, tensors, strict=True):
        if reason := tensor_unsupported_reason(name, tensor):
            return reason
    for name, child in own_children(module).items():
        if child is None or name == "parametrizations":  # those ran when the tensors were read
            continue
        if reason := child_unsupported_reason(name, child) or kernel_unsupported_reason(child, (), ()):
            return reason
    return None


def can_fuse(child: nn.Module, x: Tensor, name: str = "") -> bool:
    """Whether a parent may do a child's work on `x`: nothing watches it, and its weights are at hand."""
    return not (has_global_hooks() or is_subclassed(child)) and _is_plain(name, child, x)


def _is_plain(name: str, child: nn.Module, x: Tensor) -> bool:
    if child_unsupported_reason(name, child):
        return False
    for weight in own_parameters(child).values():
        if weight is not None and not (is_readable(weight) and weight.device == x.device):
            return False
    return all(inner is None or _is_plain(key, inner, x) for key, inner in own_children(child).items())
