"""Small calls for the self-check, made from a real call's arguments without reading their values.

A sample has the call's dtypes, layouts, options, operands and widths, and few rows. Outputs start as noise.
"""

from hmc_kernels._device.samples import attention, experts, gate, packed, streams
from hmc_kernels._device.samples.common import Sampler

SAMPLERS: dict[str, Sampler] = {
    function: sampler
    for module in (gate, experts, streams, attention, packed)
    for function, sampler in module.SAMPLERS.items()
}
