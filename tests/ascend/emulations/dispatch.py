"""Puts the emulations behind `torch.ops.npu`, and holds each call to the operator's meta kernel."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .common import ContractError, calls, on_chips, require

_EMULATIONS = {}


def emulates(*chips, meta=None, for_meta=None):
    """Marks the emulation of the operator that has the function's name.

    The function gets every argument of the schema by name, with the schema's defaults filled in.
    `meta` is the meta kernel for an operator that the wheel gives none.
    `for_meta` returns changes to the arguments, where the wheel's meta kernel refuses a documented call.
    """

    def mark(function):
        _EMULATIONS[function.__name__] = (function, chips, meta, for_meta)
        return function

    return mark


def _bind(operator, args, kwargs):
    """The dispatcher drops the arguments that equal their default."""
    parameters = operator._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def _to_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _run_meta(operator, arguments):
    kwargs = tree_map_only(torch.Tensor, _to_meta, arguments)
    args = [kwargs.pop(item.name) for item in operator._schema.arguments if not item.kwarg_only]
    return operator(*args, **kwargs)


def _describe(outputs):
    return [None if output is None else (list(output.shape), output.dtype) for output in tree_leaves(outputs)]


def _cpu_kernel(name, operator, function, chips, for_meta):
    def run(arguments):
        on_chips(*chips)
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        require(
            not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)),
            "autograd is recording, but no formula is loaded: call it inside an autograd.Function",
        )
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            outputs = function(**arguments)
            changes = for_meta(**arguments) if for_meta else {}
            found, wanted = _describe(outputs), _describe(_run_meta(operator, arguments | changes))
            require(found == wanted, f"the emulation gives {found}, but the meta kernel {wanted}")
            return tree_map_only(torch.Tensor, torch.Tensor.contiguous, outputs)

    def kernel(*args, **kwargs):
        calls[name] += 1
        try:
            return run(_bind(operator, args, kwargs))
        except (ContractError, Exception) as error:  # a meta kernel's refusal must not be swallowed either
            raise ContractError(f"{name}: {error}") from error

    return kernel


def _refuse_list(*args, **kwargs):
    raise ContractError("npu_grouped_matmul: group_list must be a tensor; a list selects another overload")


def register(library):
    for name, (function, chips, meta, for_meta) in _EMULATIONS.items():
        operator = getattr(torch.ops.npu, name).default
        library.impl(name, _cpu_kernel(name, operator, function, chips, for_meta), "CPU")
        if meta:
            library.impl(name, meta, "Meta")
    library.impl("npu_grouped_matmul.List", _refuse_list, "CPU")


class NeedsKeywords:
    """An operator that insists on keywords. Behind the dispatcher, an omitted one looks like its default."""

    def __init__(self, operator, *keywords):
        self._operator, self._keywords = operator, keywords

    def __getattr__(self, name):
        return getattr(self._operator, name)

    def __call__(self, *args, **kwargs):
        for keyword in self._keywords:
            require(keyword in kwargs, f"{self._operator.__name__}: pass {keyword} on every call")
        return self._operator(*args, **kwargs)
