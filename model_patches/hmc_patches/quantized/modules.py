"""Quantizes and dequantizes a module. A quantized one runs on the kernels, patched or not."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from hmc_kernels._interface import (
    BatchedLinear,
    QuantizedLinear,
    QuantizedWeight,
    apply_and_bind,
    compute_dtype,
    dequantize,
    has_few_rows,
    launch_bound,
    needs_gradient,
)
from hmc_patches.compat.fsdp import let_integers_shard
from hmc_patches.compat.torch import APPLY, own_parameters
from hmc_patches.compat.transformers import IS_INITIALIZED
from hmc_patches.core.copies import Members, ModuleClass, make_subclass
from hmc_patches.core.state import (
    Forward,
    Probed,
    UnsupportedError,
    backend_of,
    is_fused,
    is_intercepted,
    rounds_to_int8,
    warn,
)
from hmc_patches.core.swap import set_class, stock_class, unswap
from hmc_patches.core.weights import (
    ENDINGS,
    QUANTIZATION,
    SCALE,
    Quantization,
    part_names,
    quantization_of,
    split_ending,
    stacks_on_disk,
    stored,
    unquantized_class,
    values_of,
    weight_of,
    with_weights,
)
from hmc_patches.modules import expert_calls, experts
from hmc_patches.modules.linears import project

_GROUPED = "DeepseekV4GroupedLinear"


def _multiply(module: nn.Module, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    backend, int8 = backend_of(module), rounds_to_int8(module)
    operands = x, weight.qdata, weight.scale, weight.zero_point, weight.global_scale, bias
    if out := launch_bound(
        QuantizedLinear, module, guard := (backend, int8, weight.format, weight.block), *operands
    ):
        return out.y
    if is_intercepted():
        return functional.linear(x, dequantize(weight, x.dtype), bias if bias is None else bias.to(x.dtype))
    call = QuantizedLinear(x=x.to(compute_dtype(x, weight)), weight=weight, bias=bias, int8_activations=int8)
    return apply_and_bind(call, backend, module, guard, *operands).y


def _embedding(self: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Decodes the rows that are asked for. A subclass, which may scale them, then looks them up."""
    table = stored(self, "weight")
    # Not indexing, which would take a negative id.
    rows = {
        name: t.view(torch.uint8).index_select(0, input.flatten()).view(t.dtype)
        for name, t in table.parts.items()
    }
    values = dequantize(table.with_parts(rows), self.compute_dtype)
    if unquantized_class(self) is nn.Embedding:
        return values.view(*input.shape, self.embedding_dim)
    clone = with_weights(self, {"weight": values})
    vars(clone)["padding_idx"] = None
    return clone.forward(torch.arange(len(values), device=input.device).view_as(input), *args, **kwargs)


def _looks_up_rows(module: Any) -> bool:
    """Whether its output depends on an id only through that row."""
    if module.max_norm is not None or len(list(module.parameters())) > 1:
        return False
    stock = stock_class(module)
    return stock is nn.Embedding or stock.__name__.endswith("ScaledWordEmbedding")


def _linear(self: Any, input: Tensor) -> Tensor:
    if "weight" in own_parameters(self):
        return _multiply(self, input, stored(self, "weight"), self.bias)
    weight = values_of(self, "weight", self.compute_dtype)  # an adapter has taken it
    return project(self, input, weight, self.bias, backend_of(self))


def _grouped_linear(self: Any, x: Tensor) -> Tensor:
    weight, groups = weight_of(self, "weight", self.compute_dtype), self.n_groups
    if is_intercepted():
        return _on_values(self, x)
    if not isinstance(weight, QuantizedWeight) or weight.shape[0] // groups % weight.block[0]:
        return _dequantizing(self, x)
    if has_few_rows(x[..., 0, :]) and not (needs_gradient(x) or rounds_to_int8(self)):
        cast, backend = x.to(compute_dtype(x, weight)), backend_of(self)
        if is_fused(BatchedLinear.name, backend, cast, "few") and (
            stack := weight.by_head(groups, slice(None))
        ):
            rows = cast.reshape(-1, *x.shape[-2:]).transpose(0, 1)
            y = BatchedLinear(x=rows, weight=stack).apply(backend).y
            return y.transpose(0, 1).reshape(*x.shape[:-1], y.shape[2])
    parts = zip(x.unbind(-2), weight.split(weight.shape[0] // groups), strict=True)
    outputs = [_multiply(self, rows, part, None) for rows, part in parts]
    return torch.stack(outputs, -2)


def _dequantizing(self: Any, *args: Any, **kwargs: Any) -> Any:
    quantization = vars(self)[QUANTIZATION]
    reason = quantization.unsupported_reason or "its groups do not end where its blocks do"
    warn(f"{unquantized_class(self).__name__} dequantizes its weights on each call: {reason}")
    return _on_values(self, *args, **kwargs)


def _on_values(self: Any, *args: Any, **kwargs: Any) -> Any:
    weights = {name: values_of(self, name, self.compute_dtype) for name in vars(self)[QUANTIZATION].blocks}
    return with_weights(self, expert_calls.with_adapters(self, weights)).forward(*args, **kwargs)


def unsupported_reason(module: nn.Module, probed: Probed) -> str | None:
    """Why the kernels could not read this module's weights if they were quantized."""
    stock = stock_class(module)
    if stock is nn.Linear or stock.__name__ == _GROUPED:
        return None
    if isinstance(module, nn.Embedding) and _looks_up_rows(module):
        return None
    if not experts.recognises(module):
        return f"no kernel reads the packed weights of a {stock.__name__}"
    try:
        experts.plan(module, "auto", probed)
    except UnsupportedError as error:
        return str(error)
    return None


def quantized_members(stock: ModuleClass, fused: bool) -> Members:
    def apply(self: Any, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast changes what the module computes in, and leaves its qdata and scales alone."""
        own = [own_parameters(self)[name] for name in part_names(self)]
        self.compute_dtype = function(torch.empty(0, dtype=self.compute_dtype)).dtype

        def keeping(tensor: Tensor) -> Tensor:
            if not any(tensor is other for other in own):
                return function(tensor)
            tried = function(tensor.new_empty(0))
            return function(tensor) if tried.dtype == tensor.dtype else tensor.to(tried.device)

        return getattr(stock, APPLY)(self, keeping, recurse)

    kernel: Forward = _grouped_linear if stock.__name__ == _GROUPED else expert_calls.forward
    kernel = _linear if stock is nn.Linear else _embedding if issubclass(stock, nn.Embedding) else kernel
    return {"forward": kernel if fused else _dequantizing, APPLY: apply, "_hmc_unquantized_class": stock}


def set_quantized(
    module: Any, weights: Mapping[str, QuantizedWeight], unsupported_reason: str | None
) -> None:
    """Puts these in the places of the module's weights of the same names."""
    let_integers_shard()
    unswap(module)
    module.compute_dtype = getattr(module, next(iter(weights))).dtype  # PEFT gives adapters this dtype
    for name, quantized in weights.items():
        for part, tensor in quantized.parts.items():
            shared = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)
            own_parameters(module)[name + ENDINGS[part]] = shared
    vars(module)[QUANTIZATION] = Quantization(
        formats={name: quantized.format for name, quantized in weights.items()},
        blocks={name: quantized.block for name, quantized in weights.items()},
        unsupported_reason=unsupported_reason,
        transposed=any(quantized.transposed for quantized in weights.values()),
    )
    setattr(module, IS_INITIALIZED, True)
    set_class(module, make_subclass(stock_class(module), quantized_members, unsupported_reason is None))


def tie(model: PreTrainedModel, name: str, source: str) -> None:
    """Gives a module the quantized weight that it is tied to, and tells transformers of the scales."""
    module, weight = model.get_submodule(name), stored(model.get_submodule(source), "weight")
    if weight.qdata.is_meta:  # transformers ties them after the load, and cannot shard them before
        weight = weight.with_parts({part: tensor.detach() for part, tensor in weight.parts.items()})
    if not quantization_of(module):  # as it is if a file has both
        set_quantized(module, {"weight": weight}, unsupported_reason(module, {}))
    tied = model.all_tied_weights_keys
    first, second = (name, source) if f"{name}.weight" in tied else (source, name)
    tied.update(
        {f"{first}.weight{ENDINGS[part]}": f"{second}.weight{ENDINGS[part]}" for part in weight.parts}
    )


def freeze(module: Any) -> None:
    """Freezes what a load has made trainable, and lays a transposed stack out for decoding."""
    blocks = vars(module)[QUANTIZATION].blocks
    for name in part_names(module):
        tensor = own_parameters(module)[name].requires_grad_(False)
        if (
            blocks[split_ending(name)[0]][1] == 1
            and not tensor.is_meta
            and name not in stacks_on_disk(module)
        ):
            tensor.data = tensor.data.mT.contiguous().mT


def set_dequantized(modules: Sequence[Any], dtype: torch.dtype | None = None) -> None:
    """A weight that several of them share stays one."""
    by_scale: dict[Tensor, nn.Parameter] = {}
    for module in modules:
        own, values = own_parameters(module), {}
        for name in vars(module)[QUANTIZATION].blocks:
            if (scale := own[name + SCALE]) not in by_scale:
                with torch.no_grad():
                    decoded = values_of(module, name, dtype or module.compute_dtype)
                by_scale[scale] = nn.Parameter(decoded.contiguous())
            values[name] = by_scale[scale]
        for name in set(part_names(module)) - values.keys():
            del own[name]
        own.update(values)
        set_class(module, unquantized_class(module))
        del vars(module)[QUANTIZATION], module.compute_dtype
