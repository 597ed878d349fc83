"""Hyper-connections (mHC). n is the number of streams, and `...` any leading axes.

All the public forms are one operator, whose stages run where their operands are present: the last block's
post, the next mixes with the collapse, and a norm.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from hmc_kernels._core.binding import apply_and_bind, launch_bound
from hmc_kernels._core.checks import check, check_type
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.kernel import Out
from hmc_kernels._core.operator import KernelOperator, Needs
from hmc_kernels._core.records import NoGrad, Parameter, Record, Reduction, Shared, Tokens
from hmc_kernels._core.strides import EMPTY, Allocator
from hmc_kernels._options import Mixing
from hmc_kernels._reference.common import widened, without_autocast
from hmc_kernels._reference.mixes import Mixes, dots, inverse_rms, weigh

MIXING = Mixing()
MOST_STREAMS = 16  # kMostStreams in csrc/ops/mhc.h
_INPUTS = ("x", "y", "last_pre", "last_post", "last_comb", "phi", "alpha", "bias", "gain")
_SAMPLE_TOKENS = 72  # a whole tile, and part of another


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
    out = Mhc(x=x, phi=phi, alpha=alpha, bias=bias, gain=gain, mixing=mixing).mix((3, 2), False, backend)
    return out.out, out.post, out.comb  # type: ignore[return-value]


def mhc_post(x: Tensor, comb: Tensor | None, y: Tensor, post: Tensor, *, backend: str = "auto") -> Tensor:
    """Add a block's output y [..., D] to the streams.

    Stream j becomes post[j] * y + the sum of comb[i, j] * x[i], rounded once. A comb of None is the identity.
    """
    call = Mhc(x=x, y=y, last_post=post, last_comb=comb, mixing=MIXING)  # torch.compile reads no such default
    return call.mix((), True, backend).x_out  # type: ignore[return-value]


def mhc_collapse(
    x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, *, mixing: Mixing = MIXING, backend: str = "auto"
) -> Tensor:
    """The final collapse: x [..., n, D], phi [n, nD], alpha [1], bias [n] -> [..., D]."""
    return Mhc(x=x, phi=phi, alpha=alpha, bias=bias, mixing=mixing).mix((1,), False, backend).out  # type: ignore[return-value]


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
    out = Mhc(
        x=x,
        y=y,
        last_pre=pre,
        last_post=post,
        last_comb=comb,
        phi=phi,
        alpha=alpha,
        bias=bias,
        gain=gain,
        mixing=mixing,
    ).mix((3, 2), True, backend)
    return out.x_out, out.pre, out.post, out.comb, out.out  # type: ignore[return-value]


class MhcOutputs(Record):
    x_out: Tokens[Tensor | None] = None  # [T, n, D], after the post
    pre: Tokens[Tensor | None] = None
    post: Tokens[Tensor | None] = None
    comb: Tokens[Tensor | None] = None
    out: Tokens[Tensor | None] = None  # [T, D]: the collapse, or its norm
    cache: Tokens[NoGrad[Tensor | None]] = None  # [T, mixes + 1]: phi times x, and its inverse RMS


class MhcGradients(Record):
    """One for each input that is present, but phi's only if it is needed."""

    grad_x: Tokens[Tensor]
    grad_y: Tokens[Tensor | None] = None
    grad_last_pre: Tokens[Tensor | None] = None
    grad_last_post: Tokens[Tensor | None] = None
    grad_last_comb: Tokens[Tensor | None] = None
    grad_phi: Reduction[Tensor | None] = None
    grad_alpha: Reduction[Tensor | None] = None
    grad_bias: Reduction[Tensor | None] = None
    grad_gain: Reduction[Tensor | None] = None


class MhcCall(KernelOperator[Out]):
    """x and y have one dtype, and all the rest that of sums."""

    task_tokens = 16  # kMhcTokens in csrc/ops

    x: Tokens[Tensor]  # [T, n, D]
    y: Tokens[Tensor | None] = None  # [T, D]: the last block's output
    last_pre: Tokens[Tensor | None] = None  # [T, n]: the collapse uses this, and is then called shifted
    last_post: Tokens[Tensor | None] = None  # [T, n]
    last_comb: Tokens[Tensor | None] = None  # [T, n, n]; without it, the identity
    phi: Parameter[Tensor | None] = None  # [n or 2n or 2n + n * n, n * D]
    alpha: Parameter[Tensor | None] = None  # one value for each of phi's parts
    bias: Parameter[Tensor | None] = None
    gain: Parameter[Tensor | None] = None  # [D]
    mixing: Mixing = MIXING

    def check(self) -> None:
        self.check_form(() if self.alpha is None else (len(self.alpha),), self.y is not None)

    def check_form(self, parts: tuple[int, ...], posts: bool) -> None:
        """`parts` says how many of pre, post and comb phi may have rows for."""
        check_type("mixing", self.mixing, Mixing)
        x = self.x
        if not isinstance(x, Tensor) or x.ndim < 2:
            raise ValueError("x must be a tensor of shape [..., n, D]")
        *leading, n, hidden = x.shape

        def expect(name: str, tensor: Tensor | None, axes: str, *shape: int) -> None:
            check(name, tensor, ", ".join([*"." * len(leading), axes]), (*leading, *shape), x)

        expect("x", x, "n, D", n, hidden)
        if not (0 < n <= MOST_STREAMS and hidden):
            raise ValueError(f"x has {n} streams of {hidden} values: use 1 to {MOST_STREAMS}, not empty")
        if posts:
            expect("y", self.y, "D", hidden)
            expect("post", self.last_post, "n", n)
        if self.last_comb is not None:
            expect("comb", self.last_comb, "n, n", n, n)
        if self.last_pre is not None:
            expect("pre", self.last_pre, "n", n)
        if not parts:
            return
        given = self.alpha.numel() if isinstance(self.alpha, Tensor) else 0
        count = parts[-1] if given == parts[-1] else parts[0]
        rows, letters = ((n, "n"), (2 * n, "2n"), (2 * n + n * n, "2n + n²"))[count - 1]
        check("alpha", self.alpha, "parts", (count,), x)
        check("phi", self.phi, f"{letters}, nD", (rows, n * hidden), x)
        check("bias", self.bias, letters, (rows,), x)
        if self.gain is not None:
            check("gain", self.gain, "D", (hidden,), x)

    def normalise(self, h: Tensor) -> Tensor:
        """The norm after the collapse, if there is one."""
        if self.gain is None:
            return h
        h = h * inverse_rms(h, self.mixing)
        return self.gain * (h.to(self.x.dtype) if self.mixing.round_before_gain else h)

    def _mixes(self, cache: Tensor | None) -> Mixes:
        assert cache is not None and self.alpha is not None and self.bias is not None
        return Mixes(cache, self.alpha, self.bias, self.x.shape[1], self.mixing)

    def _collapse(self, streams: Tensor, pre: Tensor) -> tuple[Tensor, Tensor]:
        """The weights, and h, which is rounded unless it is shifted."""
        if self.last_pre is not None:
            return self.last_pre, weigh(self.last_pre, streams)
        return pre, widened(weigh(pre, streams).to(self.x.dtype))

    def sample_sizes(self) -> Hashable:
        return self.x.shape[1:], None if self.phi is None else len(self.phi)

    def sample(self, out: Out, draw: Draw) -> tuple[Self, Out]:
        call = draw.record(self, _SAMPLE_TOKENS)
        if call.phi is not None:
            call.phi *= call.phi.shape[1] ** -0.5
        return call, draw.record(out, _SAMPLE_TOKENS)


class Mhc(MhcCall[MhcOutputs]):
    name = "mhc"
    stages = {
        "post": "y last_post last_comb x_out | x",
        "phi_rms": "phi cache | x x_out",
        "mapping": "cache alpha bias pre post",
        "sinkhorn": "comb",
        "pre": "pre last_pre | x x_out out",
        "rms_norm": "gain | out",
    }

    def flattened(self) -> Self:
        """From a call whose operands have any leading axes and any float dtypes."""
        x, axes, wide = self.x, self.x.ndim - 2, torch.promote_types(self.x.dtype, torch.float32)
        tokens = x.shape[:axes].numel()

        def by_token(tensor: Tensor | None, dtype: torch.dtype = wide) -> Tensor | None:
            return None if tensor is None else tensor.reshape(tokens, *tensor.shape[axes:]).to(dtype)

        phi, alpha, bias, gain = (
            t if t is None else t.to(wide) for t in (self.phi, self.alpha, self.bias, self.gain)
        )
        return type(self)(
            x=x.reshape(tokens, *x.shape[axes:]),
            y=by_token(self.y, x.dtype),  # under autocast a block answers in another dtype
            last_pre=by_token(self.last_pre),
            last_post=by_token(self.last_post),
            last_comb=by_token(self.last_comb),
            phi=phi,
            alpha=alpha,
            bias=bias,
            gain=gain,
            mixing=self.mixing,
        )

    def mix(self, parts: tuple[int, ...], posts: bool, backend: str) -> MhcOutputs:
        """`apply` for such a call, which must be of this form."""
        check_type("mixing", self.mixing, Mixing)
        settings = (backend, self.mixing, parts, posts)
        operands = [self.x, self.y, self.last_pre, self.last_post, self.last_comb]
        operands += (self.phi, self.alpha, self.bias, self.gain)
        if out := launch_bound(Mhc, None, settings, *operands):
            return out
        self.check_form(parts, posts)
        return apply_and_bind(self.flattened(), backend, None, settings, *operands, leading=self.x.shape[:-2])

    def outputs(self, empty: Allocator, needs: Needs) -> MhcOutputs:
        x, (tokens, n, hidden) = self.x, self.x.shape
        out = MhcOutputs(x_out=None if self.y is None else empty(x))
        if self.phi is not None and self.alpha is not None:
            out.pre = empty.wide(x, tokens, n)
            out.post = empty.wide(x, tokens, n) if self.alpha.shape[0] > 1 else None
            out.comb = empty.wide(x, tokens, n, n) if self.alpha.shape[0] > 2 else None
            out.out, out.cache = empty(x, (tokens, hidden)), empty.wide(x, tokens, self.phi.shape[0] + 1)
        return out

    @without_autocast
    def reference(self, out: MhcOutputs) -> None:
        x = self.x
        if self.y is not None and self.last_post is not None:
            mixed = x if self.last_comb is None else torch.bmm(self.last_comb.mT, widened(x))
            x = torch.addcmul(mixed, self.last_post[..., None], self.y[:, None], out=out.x_out)
        if self.phi is None or out.out is None:
            return
        streams = widened(x)
        flat = streams.flatten(1)
        mixes = self._mixes(
            torch.cat((flat @ self.phi.T, inverse_rms(flat, self.mixing)), dim=1, out=out.cache)
        )
        for name in ("pre", "post", "comb"):
            if (target := getattr(out, name)) is not None:
                target.copy_(getattr(mixes, name))
        out.out.copy_(self.normalise(self._collapse(streams, mixes.pre)[1]))

    def save_for_backward(self, out: MhcOutputs, needs: Needs) -> object:
        return self, out.cache, None if self.phi is None else out.x_out

    def backward(self, out: MhcOutputs, grad: MhcOutputs, needs: Needs, backend: str) -> MhcGradients:
        return MhcBackward(
            **vars(self),
            mixed=self.x if self.phi is None or out.x_out is None else out.x_out,
            cache=out.cache,
            grad_x_out=grad.x_out,
            grad_pre=grad.pre,
            grad_post=grad.post,
            grad_comb=grad.comb,
            grad_out=grad.out,
        ).apply(backend, needs)


class MhcBackward(MhcCall[MhcGradients]):
    name = "mhc_backward"
    stages = {
        "pack": "phi",
        "output_init": "grad_phi grad_alpha grad_bias grad_gain",
        "rms_norm_grad": "gain grad_gain | grad_out mixed cache alpha bias last_pre",
        "pre_and_mapping": "alpha bias"
        " | mixed cache last_pre grad_out grad_pre grad_post grad_comb grad_last_pre",
        "phi_rms": "phi grad_phi grad_alpha grad_bias | mixed cache",
        "streams_and_post": "grad_x grad_x_out x y last_post last_comb grad_y grad_last_post grad_last_comb"
        " | mixed cache",
        "reduce": "grad_alpha grad_bias grad_gain | cache",
    }

    mixed: Tokens[Shared[Tensor]]  # the streams that phi projected
    cache: Tokens[Shared[Tensor | None]] = None
    grad_x_out: Tokens[Tensor | None] = None
    grad_pre: Tokens[Tensor | None] = None
    grad_post: Tokens[Tensor | None] = None
    grad_comb: Tokens[Tensor | None] = None
    grad_out: Tokens[Tensor | None] = None

    def outputs(self, empty: Allocator, needs: Needs) -> MhcGradients:
        inputs = (name for name in _INPUTS if name != "phi" or "phi" in needs)
        return MhcGradients(
            **{f"grad_{name}": empty(x) for name in inputs if (x := getattr(self, name)) is not None}
        )

    def normalise_backward(self, grad: Tensor, h: Tensor, out: MhcGradients) -> Tensor:
        """Fills the gain's gradient, and returns h's."""
        if self.gain is None:
            return grad
        scale = inverse_rms(h, self.mixing)
        normed, gained = h * scale, grad * self.gain
        torch.sum(grad * normed, 0, out=out.grad_gain)
        return scale * (gained - normed * (gained * normed).mean(1, keepdim=True))

    def _pre_backward(self, phi: Tensor, out: MhcGradients) -> Tensor:
        """Returns the gradient of the streams through the mixes and the collapse."""
        assert self.cache is not None and out.grad_alpha is not None
        streams, mixes = widened(self.mixed), self._mixes(self.cache)
        weights, h = self._collapse(streams, mixes.pre)
        grad_h = torch.zeros_like(h) if self.grad_out is None else widened(self.grad_out)
        grad_h = self.normalise_backward(grad_h, h, out)
        grad_weights, grad_pre = dots(streams, grad_h), self.grad_pre
        if out.grad_last_pre is not None:
            out.grad_last_pre.copy_(grad_weights)
        else:
            grad_pre = grad_weights if grad_pre is None else grad_pre + grad_weights
        grad_logits = mixes.backward(grad_pre, self.grad_post, self.grad_comb)
        torch.sum(grad_logits, 0, out=out.grad_bias)
        out.grad_alpha.zero_().index_add_(0, mixes.parts, (grad_logits * mixes.normed).sum(0))
        flat, scale = streams.flatten(1), self.cache[:, -1:]
        grad_projected = grad_logits * mixes.alphas * scale
        if out.grad_phi is not None:
            torch.mm(grad_projected.T, flat, out=out.grad_phi)
        shrink = scale.square() * (grad_projected * self.cache[:, :-1]).sum(1, keepdim=True) / flat.shape[1]
        grad = (grad_projected @ phi).addcmul_(flat, shrink, value=-1).view_as(streams)
        return grad.addcmul_(weights[..., None], grad_h[:, None])

    @without_autocast
    def reference(self, out: MhcGradients) -> None:
        if self.phi is None:
            grad = widened(torch.zeros_like(self.x) if self.grad_x_out is None else self.grad_x_out)
        else:
            grad = self._pre_backward(self.phi, out)
            if self.grad_x_out is not None:
                grad += self.grad_x_out
        if self.y is not None:
            assert self.last_post is not None and out.grad_y is not None and out.grad_last_post is not None
            out.grad_y.copy_(weigh(self.last_post, grad))
            out.grad_last_post.copy_(dots(grad, widened(self.y)))
        if self.last_comb is not None:
            torch.bmm(widened(self.x), grad.mT, out=out.grad_last_comb)
            grad = torch.bmm(self.last_comb, grad)
        out.grad_x.copy_(grad)

    def sample(self, out: MhcGradients, draw: Draw) -> tuple[Self, MhcGradients]:
        call, out = super().sample(out, draw)
        mhc = call.cast_to(Mhc)
        mhc.reference(forward := mhc.outputs(EMPTY, ()))
        mixed = call.x if call.phi is None or forward.x_out is None else forward.x_out
        return replace(call, mixed=mixed, cache=forward.cache), out
