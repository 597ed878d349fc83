"""The kernels that only a decoding step has."""

from torch import Tensor

from hmc_kernels._backends.cpu.launch import Fields, Launch, describe, sizes
from hmc_kernels._ops.compress import Compress, Compressed
from hmc_kernels._ops.elementwise import AXES, NUMBER_TYPES, Elementwise, Gather, Gathered, Result
from hmc_kernels._options import require


@describe.register
def _elementwise(call: Elementwise, out: Result) -> Launch:
    call.check_for(out.out)
    shape = (1,) * (AXES - out.out.ndim) + tuple((call.x if call.operation == "mean" else out.out).shape)
    axes = list(range(len(shape)))
    while len(axes) > AXES and (single := [axis for axis in axes[:-1] if shape[axis] == 1]):
        axes.remove(single[0])
    require(len(axes) == AXES, f"{call.operation} takes at most {AXES} axes, and not {list(shape)}")

    def strided(x: Tensor) -> Fields:
        steps = [0] * (len(shape) - x.ndim) + [
            step * (size > 1) for size, step in zip(x.shape, x.stride(), strict=True)
        ]
        return {"data": x, "type": NUMBER_TYPES[x.dtype]} | {
            f"stride{i}": steps[axis] for i, axis in enumerate(axes)
        }

    operands = {
        name: strided(x) for name, x in (("x", call.x), ("y", call.y), ("out", out.out)) if x is not None
    }
    extent = {f"size{i}": shape[axis] for i, axis in enumerate(axes)}
    return Launch("hmc_elementwise", operation=call.operation, scalar=call.scalar, **operands, **extent)


@describe.register
def _gather(call: Gather, out: Gathered) -> Launch:
    table = call.table if call.table.stride(1) == 1 else call.table.contiguous()
    widths = (table.shape[1] * table.itemsize, table.stride(0) * table.itemsize)
    shape = sizes("count rows row_bytes stride_bytes", len(call.ids), len(table), *widths)
    return Launch("hmc_gather", out, ids=call.ids, table=table, **shape)


@describe.register
def _compress(call: Compress, out: Compressed) -> Launch:
    shape = (*call.kv.shape[:2], out.entries.shape[2], len(call.position_bias), call.halves - 1)
    return Launch("hmc_compress", call, out, **sizes("batch tokens width ratio overlaps", *shape))
