"""The experts."""

import math
from collections.abc import Sequence

from torch import Tensor

from hmc_kernels._backends.cpu.launch import Fields, Launch, describe, matrix, sizes, strided, view
from hmc_kernels._core.disk_tensor import DiskTensor, Place, in_memory
from hmc_kernels._core.kernel import Out
from hmc_kernels._core.lora import LoRAGradients, LoRAWeights
from hmc_kernels._core.quantized import QuantizedWeight, Weight
from hmc_kernels._core.records import map_tensors, tensors_in
from hmc_kernels._core.strides import has_experts_innermost
from hmc_kernels._ops.moe_ffn import MoeCall, MoeFfn, MoeFfnBackward, MoeGradients, MoeOutputs, MoeSaved


def _adapter(
    adapter: LoRAWeights | None, lora_hidden: Tensor | None, grads: LoRAGradients | None
) -> Fields | None:
    if adapter is None:
        return None
    factors: dict[str, Tensor | None] = {"lora_a": adapter.lora_a, "lora_b": adapter.lora_b}
    if grads is not None:
        factors |= {"grad_lora_a": grads.lora_a, "grad_lora_b": grads.lora_b}
    views = {
        name: strided(t) if t is not None and has_experts_innermost(t) else t for name, t in factors.items()
    }
    return {"rank": adapter.rank, "scale": adapter.scale, "lora_hidden": lora_hidden, **views}


def _stacks(call: MoeCall[Out]) -> tuple[Sequence[Weight], Place | None]:
    """If they are one block on disk, the slots of its cache, and the block."""
    stacks = call.gate_up, call.down
    parts = list(tensors_in(stacks))
    if not (on_disk := [part for part in parts if isinstance(part, DiskTensor)]):
        return stacks, None
    blocks = {part.place[:2] for part in on_disk}
    if len(on_disk) == len(parts) and len(blocks) == 1 and all(part.is_stack() for part in on_disk):
        return map_tensors(DiskTensor.in_slots, stacks), on_disk[0].place  # type: ignore[arg-type]
    return map_tensors(in_memory, stacks), None


def _launch(entry: str, call: MoeCall[Out], out: Out, saved: MoeSaved, **fields: object) -> Launch:
    int8 = call.int8_activations and isinstance(call, MoeFfn)
    stacks, place = _stacks(call)
    fields["source"] = place and {"fetch": place.cache.address, "block": place.block}
    for name, stack in zip(("gate_up", "down"), stacks, strict=True):
        fields[name], fields[f"{name}_quantization"] = matrix(stack, call.mxfp8, int8_activations=int8)
        adapter, hidden = getattr(call, f"{name}_adapter"), getattr(saved, f"{name}_lora_hidden")
        fields[f"{name}_adapter"] = _adapter(adapter, hidden, getattr(out, f"grad_{name}_adapter", None))
        fields[f"grad_{name}_adapter"] = None
        if (grad := getattr(out, f"grad_{name}", None)) is not None:
            fields[f"grad_{name}"] = view(grad, either_axis=True)
    if isinstance(saved.projected, QuantizedWeight):
        fields["projected_codes"] = saved.projected.qdata.contiguous()
        fields["projected_scales"] = saved.projected.scale.contiguous()
    else:
        fields["projected"] = saved.projected
    fields |= sizes("tokens top_k experts hidden width", *call.indices.shape, *call.down.shape)
    activation = vars(call.activation) | {"limit": call.activation.limit or math.inf}
    launch = Launch(
        entry, call, out, activation=activation, mxfp8=None, int8_activations=None, saved=None, **fields
    )
    launch.cache = place.cache if place else None
    return launch


@describe.register
def _forward(call: MoeFfn, out: MoeOutputs) -> Launch:
    return _launch("hmc_moe_forward", call, out, out.saved)


@describe.register
def _backward(call: MoeFfnBackward, out: MoeGradients) -> Launch:
    return _launch("hmc_moe_backward", call, out, call.saved, y=call.grad_y, grad_y=None)
