"""Hyper-connections (mHC). n is the number of streams, and `...` any leading axes."""

from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends import check_backend, select
from hmc_kernels._cpu.repeats import repeatable
from hmc_kernels._ops.checks import check, check_type
from hmc_kernels._ops.operator import Operator
from hmc_kernels._options import Mixing, require
from hmc_kernels._streams import Inputs, Outputs

MIXING = Mixing()
MOST_STREAMS = 16  # kMostStreams in csrc/ops/mhc.h


def mhc_pre(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    gain: Tensor | None = None,
    mixing: Mixing = MIXING,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Collapse the streams into a block's input, and compute the mixes that will bring its output back.

    x [..., n, D], phi [2n + n², nD], alpha [3], bias [2n + n²] -> h [..., D], post [..., n], comb [..., n, n]

    The mixes are float32. With `gain` [D], h comes out RMS-normalised. With only 2n rows in phi and two
    values in alpha, the streams are not mixed with each other, and comb is None.
    """
    outputs = _apply(Inputs(x, phi=phi, alpha=alpha, bias=bias, gain=gain), (3, 2), mixing, backend)
    return outputs.out, outputs.post, outputs.comb


def mhc_post(x: Tensor, comb: Tensor | None, y: Tensor, post: Tensor, *, backend: str = "auto") -> Tensor:
    """Add a block's output y [..., D] to the streams.

    Stream j becomes post[j] * y + the sum of comb[i, j] * x[i], rounded once. A comb of None is the identity.
    """
    return _apply(Inputs(x, y, last_post=post, last_comb=comb), (), MIXING, backend, posts=True).x_out


def mhc_collapse(
    x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, *, mixing: Mixing = MIXING, backend: str = "auto"
) -> Tensor:
    """The final collapse: x [..., n, D], phi [n, nD], alpha [1], bias [n] -> [..., D]."""
    return _apply(Inputs(x, phi=phi, alpha=alpha, bias=bias), (1,), mixing, backend).out


def mhc_boundary(
    x: Tensor,
    comb: Tensor | None,
    y: Tensor,
    post: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gain: Tensor | None,
    *,
    pre: Tensor | None = None,
    mixing: Mixing = MIXING,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """End one block and prepare the next: `mhc_post` and `mhc_pre` with its norm, in one pass.

    Returns the new streams, the next pre, post and comb, and the next block's input.

    Given the last block's `pre`, the collapse uses that instead of the new one. This shifted form is
    DeepSeek-V4.1's. It is another model than V4, and not a faster way to compute it.
    """
    inputs = Inputs(x, y, pre, post, comb, phi, alpha, bias, gain)
    return _apply(inputs, (3, 2), mixing, backend, posts=True)[:5]


def _apply(
    inputs: Inputs, parts: tuple[int, ...], mixing: Mixing, backend: str, posts: bool = False
) -> Outputs:
    """`parts` says how many of pre, post and comb phi may have rows for."""
    gain = inputs.gain
    if isinstance(gain, Tensor) and gain.dtype in (torch.bfloat16, torch.float16):
        gain = gain.float()  # here, because a call that casts cannot be repeated
    return Outputs(*_mix(*inputs[:-1], gain, parts, mixing, backend, posts)[:5])


@repeatable
def _mix(*args: Any) -> tuple[Tensor | None, ...]:
    inputs, (parts, mixing, backend, posts) = Inputs(*args[:9]), args[9:]
    check_backend(backend)
    check_type("mixing", mixing, Mixing)
    x = inputs.x
    if not isinstance(x, Tensor) or x.ndim < 2:
        raise ValueError("x must be a tensor of shape [..., n, D]")
    check_streams(inputs, parts, posts)
    leading, wide = x.shape[:-2], torch.promote_types(x.dtype, torch.float32)
    tokens = leading.numel()
    by_token: list[Any] = [
        t if t is None else t.reshape(tokens, *t.shape[len(leading) :]) for t in inputs[:5]
    ]
    if posts:
        by_token[1] = by_token[1].to(x.dtype)  # under autocast a block answers in another dtype
    rest = [t if t is None else t.to(wide) for t in (*by_token[2:], *inputs[5:])]
    results = _forward(*by_token[:2], *rest, backend, mixing)
    shapes = _output_shapes(inputs, tuple(leading))
    return tuple(None if shape is None else t.view(shape) for t, shape in zip(results, shapes, strict=True))


def check_streams(inputs: Inputs, parts: tuple[int, ...], posts: bool) -> None:
    x = inputs.x
    *leading, n, hidden = x.shape

    def expect(name: str, tensor: Tensor, axes: str, *shape: int) -> None:
        check(name, tensor, ", ".join([*"." * len(leading), axes]), (*leading, *shape), x)

    expect("x", x, "n, D", n, hidden)
    require(
        0 < n <= MOST_STREAMS and hidden,
        f"x has {n} streams of {hidden} values: use 1 to {MOST_STREAMS}, not empty",
    )
    if posts:
        expect("y", inputs.y, "D", hidden)
        expect("post", inputs.last_post, "n", n)
    if inputs.last_comb is not None:
        expect("comb", inputs.last_comb, "n, n", n, n)
    if inputs.last_pre is not None:
        expect("pre", inputs.last_pre, "n", n)
    if not parts:
        return
    given = inputs.alpha.numel() if isinstance(inputs.alpha, Tensor) else 0
    count = parts[-1] if given == parts[-1] else parts[0]
    rows, letters = ((n, "n"), (2 * n, "2n"), (2 * n + n * n, "2n + n²"))[count - 1]
    check("alpha", inputs.alpha, "parts", (count,), x)
    check("phi", inputs.phi, f"{letters}, nD", (rows, n * hidden), x)
    check("bias", inputs.bias, letters, (rows,), x)
    if inputs.gain is not None:
        check("gain", inputs.gain, "D", (hidden,), x)


def _output_shapes(inputs: Inputs, leading: tuple[int, ...]) -> list[tuple[int, ...] | None]:
    (n, hidden), parts = inputs.x.shape[-2:], 0 if inputs.phi is None else inputs.alpha.shape[0]
    shapes = [(n, hidden), (n,), (n,), (n, n), (hidden,), (inputs.phi.shape[0] + 1 if parts else 0,)]
    present = [inputs.y is not None, parts > 0, parts > 1, parts > 2, parts > 0, parts > 0]
    return [(*leading, *shape) if there else None for shape, there in zip(shapes, present, strict=True)]


def _fake(*args: Any) -> tuple[Tensor, ...]:
    """What is absent is empty."""
    inputs = Inputs(*args[:9])
    x, wide = inputs.x, torch.promote_types(inputs.x.dtype, torch.float32)
    dtypes = (x.dtype, wide, wide, wide, x.dtype, wide)
    shapes = _output_shapes(inputs, x.shape[:1])
    return tuple(x.new_empty(shape or 0, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True))


def _present(inputs: Inputs, tensors: Any) -> Outputs:
    shapes = _output_shapes(inputs, ())
    return Outputs(*(None if shape is None else t for t, shape in zip(tensors, shapes, strict=False)))


def _run(*args: Any) -> tuple[Tensor, ...]:
    inputs, (backend, mixing), outputs = Inputs(*args[:9]), args[9:], _fake(*args)
    select(backend, inputs.x).mhc(inputs.x, inputs, mixing, _present(inputs, outputs))
    return outputs


def _empty_gradients(*args: Any) -> Inputs:
    skipped = -1 if args[16] else Inputs._fields.index("phi")
    return Inputs(
        *(None if t is None or i == skipped else t.new_empty(t.shape) for i, t in enumerate(args[:9]))
    )


def _run_backward(*args: Any) -> list[Tensor]:
    inputs, (x_out, cache), (backend, mixing) = Inputs(*args[:9]), args[9:11], args[17:]
    # Parameters can be replaced between the two passes.
    check_streams(inputs, () if inputs.phi is None else (len(inputs.alpha),), inputs.y is not None)
    grads, mixed = _empty_gradients(*args), inputs.x if x_out is None else x_out
    select(backend, mixed).mhc_backward(mixed, cache, inputs, mixing, _present(inputs, args[11:16]), grads)
    return [tensor for tensor in grads if tensor is not None]


def _save(ctx: Any, outputs: tuple[Tensor, ...], *args: Any) -> None:
    inputs = Inputs(*args[:9])
    ctx.mark_non_differentiable(outputs[5])
    ctx.set_materialize_grads(False)
    projects_x_out = inputs.y is not None and inputs.phi is not None
    ctx.save_for_backward(*inputs, outputs[0] if projects_x_out else None, outputs[5])
    ctx.settings = args[9:]


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, wanted = ctx.saved_tensors, Inputs(*ctx.needs_input_grad[:9])
    results = iter(_backward(*saved, *grads[:5], wanted.phi, *ctx.settings))
    computed = Inputs(*(t is not None for t in saved[:9]))._replace(phi=wanted.phi)
    return tuple(next(results) if there else None for there in computed)


def _optional(names: Any) -> str:
    return ", ".join(f"Tensor? {name}" for name in names)


_INPUTS = f"Tensor x, {_optional(Inputs._fields[1:])}"
_forward = Operator("mhc", f"{_INPUTS}, str backend", Mixing, f"({', '.join(['Tensor'] * 6)})", _run, _fake)
_backward = Operator(
    "mhc_backward",
    f"{_INPUTS}, Tensor? x_out, Tensor cache, {_optional(f'grad_{name}' for name in Outputs._fields[:5])}, "
    "bool trains_phi, str backend",
    Mixing,
    "Tensor[]",
    _run_backward,
    lambda *args: [tensor for tensor in _empty_gradients(*args) if tensor is not None],
)
_forward.register_autograd(_save, _differentiate)
