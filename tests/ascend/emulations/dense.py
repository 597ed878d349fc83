"""RMSNorm, rotary embeddings and cross-entropy."""

import torch

from .common import CHIPS, FLOATS, absent, check, garbage, one_of, require, within
from .dispatch import emulates


def _check_norm(x, gamma):
    check("self", x, FLOATS)
    require(2 <= x.dim() <= 8, "self must have 2 to 8 dimensions")
    check("gamma", gamma, (x.dtype, torch.float32), x.shape[-1:])


@emulates(*CHIPS)
def npu_rms_norm(self, gamma, epsilon):
    _check_norm(self, gamma)
    rstd = (self.double().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (self * rstd * gamma).to(self.dtype), rstd.float()


@emulates(*CHIPS)
def npu_rms_norm_backward(dy, self, gamma, rstd):
    _check_norm(self, gamma)
    check("dy", dy, self.dtype, self.shape)
    check("rstd", rstd, torch.float32, (*self.shape[:-1], 1))
    normed, gained = self.double() * rstd, dy.double() * gamma
    dx = rstd * (gained - normed * (gained * normed).mean(-1, keepdim=True))
    return dx.to(self.dtype), (dy * normed).flatten(0, -2).sum(0).float()


@emulates(*CHIPS)
def npu_rotary_mul(self, r1, r2, rotary_mode, rotate):
    """Only the layout BSND with tables 1S1D, which both modes take."""
    absent(rotate=rotate)
    one_of("rotary_mode", rotary_mode, "half", "interleave")
    check("self", self, FLOATS, (None,) * 4)
    batch, positions, heads, width = self.shape
    require(batch * heads < 1000 and width < 896 and width % 2 == 0, "B * N or D is out of range")
    for name, table in (("r1", r1), ("r2", r2)):
        check(name, table, self.dtype, (1, positions, 1, width))
    x = self.double()
    if rotary_mode == "half":
        turned = torch.cat((-x[..., width // 2 :], x[..., : width // 2]), -1)
    else:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return (r1 * x + r2 * turned).to(self.dtype)


def _check_loss(scores, target, weight, reduction, ignore_index, label_smoothing, lse_square_scale_for_zloss):
    absent(weight=weight)
    check("the scores", scores, FLOATS, (None, None))
    check("target", target, torch.int64, scores.shape[:1])
    within("target", target, 0, scores.shape[1])
    require(len(scores) <= 200000, "N must be at most 200000")
    one_of("reduction", reduction, "none")
    require(
        ignore_index < 0 and label_smoothing == lse_square_scale_for_zloss == 0, "an option is not emulated"
    )


@emulates(*CHIPS)
def npu_cross_entropy_loss(input, target, return_zloss, **options):
    _check_loss(input, target, **options)
    one_of("return_zloss", return_zloss, False)
    log_prob = input.double().log_softmax(1).to(input.dtype)
    return -log_prob.gather(1, target[:, None])[:, 0], log_prob, *garbage((2, len(input)), input.dtype)


@emulates(*CHIPS)
def npu_cross_entropy_loss_backward(grad_loss, log_prob, target, grad_zloss, lse_for_zloss, **options):
    absent(grad_zloss=grad_zloss, lse_for_zloss=lse_for_zloss)
    _check_loss(log_prob, target, **options)
    check("grad_loss", grad_loss, log_prob.dtype, target.shape)
    wanted = torch.nn.functional.one_hot(target, log_prob.shape[1])
    return ((log_prob.double().exp() - wanted) * grad_loss[:, None]).to(log_prob.dtype)
