"""Samples of hyper-connections."""

from typing import Any

from torch import Tensor

from hmc_kernels import _reference
from hmc_kernels._device.draw import Draw
from hmc_kernels._device.samples.common import Sample, Sampler
from hmc_kernels._options import Mixing
from hmc_kernels._streams import Inputs, Outputs

_TOKENS = 72  # a whole tile, and part of another


def _stream_shapes(inputs: Inputs) -> tuple[Inputs, Outputs]:
    (_, n, hidden), mixes = inputs.x.shape, 0 if inputs.phi is None else len(inputs.phi)
    streams, vector, mix, comb = ((_TOKENS, *shape) for shape in ((n, hidden), (hidden,), (n,), (n, n)))
    parts = () if inputs.phi is None else inputs.alpha.shape
    return (
        Inputs(streams, vector, mix, mix, comb, (mixes, n * hidden), parts, (mixes,), (hidden,)),
        Outputs(streams, mix, mix, comb, vector, (_TOKENS, mixes + 1)),
    )


def _drawn(draw: Draw, group: Any, shapes: Any) -> Any:
    return type(group)(*(draw.like(tensor, *shape) for tensor, shape in zip(group, shapes, strict=True)))


def _mhc(x: Tensor, inputs: Inputs, mixing: Mixing, outputs: Outputs) -> Sample:
    draw, shapes = Draw(), _stream_shapes(inputs)
    inputs = _drawn(draw, inputs, shapes[0])
    if inputs.phi is not None:
        inputs.phi.mul_(inputs.phi.shape[1] ** -0.5)
    return Sample((inputs.x, inputs, mixing, _drawn(draw, outputs, shapes[1])))


def _mhc_backward(
    mixed: Tensor, cache: Tensor, inputs: Inputs, mixing: Mixing, given: Outputs, grads: Inputs
) -> Sample:
    draw, shapes = Draw(1), _stream_shapes(inputs)
    like = Outputs(None if inputs.y is None else mixed, None, None, None, mixed, cache)
    forward = _mhc(mixed, inputs, mixing, like).args
    _reference.mhc(*forward)
    _, inputs, _, outputs = forward
    mixed = inputs.x if inputs.y is None or inputs.phi is None else outputs.x_out
    rest = (_drawn(draw, given, shapes[1]), _drawn(draw, grads, shapes[0]))
    return Sample((mixed, outputs.cache, inputs, mixing, *rest))


SAMPLERS = {
    "mhc": Sampler(_mhc, lambda x, inputs, *_: _stream_shapes(inputs)),
    "mhc_backward": Sampler(_mhc_backward, lambda mixed, cache, inputs, *_: _stream_shapes(inputs)),
}
