"""Linear attention's recurrence in blocks of tokens. `csrc/ops/scan_block.h` has its equations.

Tensors are [B, H, N, L, ...] for N blocks of L tokens. All blocks are worked on at once, and only the passing
of the state is a loop. A decay's last axis has a value for each of a key's channels, or one for all.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Operands(NamedTuple):
    """Each is [B, H, T, ...]. Their gradients come in the same form."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor


def _exp(logs: Tensor) -> Tensor:
    """With 0 for what is so small that products with it would be subnormal, and slow."""
    least = -69 if logs.dtype == torch.float32 else -690
    return functional.threshold(logs, least, -torch.inf).exp_()


def _from_here_on(x: Tensor, axis: int) -> Tensor:
    return x.flip(axis).cumsum(axis).flip(axis)


def _delayed(x: Tensor, tokens: int) -> Tensor:
    return functional.pad(x, (0, 0, tokens, -tokens))


class Scan:
    """
    Attributes:
        states: [B, H, N + 1, K, V]: the one before each block, and the last.
    """

    def __init__(self, operands: Operands, state: Tensor, is_delta: bool) -> None:
        self.tokens, self.is_delta = operands.q.shape[2], is_delta
        self.by_channel = operands.log_decay.shape[3] > 1
        # A decay for each pair of tokens and each channel is large, so such blocks are short.
        self.length = min(self.tokens, 16 if self.by_channel else 64)
        self.q, self.k, self.v, logs, self.beta = q, k, v, logs, beta = [*map(self._in_blocks, operands)]
        self.earlier = torch.ones(self.length, self.length, 1, dtype=torch.bool, device=q.device)
        self.earlier[..., 0].tril_(-1)
        # Sums over the tokens between two. The differences of running sums would cancel.
        between = torch.where(self.earlier, logs[..., None, :], 0).cumsum_(-3)
        self.pair_decays = _exp(between.masked_fill_(self.earlier.transpose(0, 1), -torch.inf))
        self.since_start, self.until_end = _exp(logs.cumsum(-2)), self.pair_decays[..., -1, :, :]
        self.whole_decay = self.since_start[..., -1, :, None]
        self.pair_keys = self.pair_decays * k[..., None, :, :] if self.by_channel else None
        self.decayed_q, self.kept_k, self.scores = q * self.since_start, k * self.until_end, self._score(q)
        writes = beta * v
        if is_delta:
            self.decayed_k, self.key_scores = k * self.since_start, self._score(k).tril_(-1)
            identity = torch.eye(self.length, dtype=q.dtype, device=q.device)
            system = beta * self.key_scores
            self.inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
            writes, self.erased = self.inverse @ writes, self.inverse @ (beta * self.decayed_k)
        states = [state]
        for n in range(q.shape[2]):
            if is_delta:
                writes[:, :, n] -= self.erased[:, :, n] @ states[n]
            added = self.kept_k[:, :, n].mT @ writes[:, :, n]
            states.append(added.addcmul_(self.whole_decay[:, :, n], states[n]))
        self.writes, self.states = writes, torch.stack(states, 2)

    def _in_blocks(self, x: Tensor) -> Tensor:
        return (
            functional.pad(x, (0, 0, 0, -self.tokens % self.length))
            .contiguous()
            .unflatten(2, (-1, self.length))
        )

    def _in_tokens(self, x: Tensor) -> Tensor:
        return x.flatten(2, 3)[:, :, : self.tokens]

    def _score(self, x: Tensor) -> Tensor:
        if self.pair_keys is None:
            return (x @ self.k.mT).mul_(self.pair_decays[..., 0])
        return (x[..., None, :] @ self.pair_keys.mT)[..., 0, :]

    def output(self) -> Tensor:
        return self._in_tokens((self.decayed_q @ self.states[:, :, :-1]).add_(self.scores @ self.writes))

    def gradients(self, grad_out: Tensor, grad_state: Tensor) -> tuple[Operands, Tensor]:
        """From that of the last state. The second result is that of the first."""
        grad_out, states = self._in_blocks(grad_out), self.states[:, :, :-1]
        grad_writes, read, later = self.scores.mT @ grad_out, self.decayed_q.mT @ grad_out, []
        for n in reversed(range(grad_out.shape[2])):
            later.append(grad_state)
            grad_writes[:, :, n] += self.kept_k[:, :, n] @ grad_state
            grad_state = torch.addcmul(read[:, :, n], self.whole_decay[:, :, n], grad_state)
            if self.is_delta:
                grad_state -= self.erased[:, :, n].mT @ grad_writes[:, :, n]
        grad_states, errors = torch.stack(later[::-1], 2), self.v
        if self.is_delta:
            grad_writes = self.inverse.mT @ grad_writes
            errors = errors - self.decayed_k @ states - self.key_scores @ self.writes
        grad_v, grad_beta = self.beta * grad_writes, (grad_writes * errors).sum(-1, keepdim=True)

        # A log decay's gradient is the sum over the paths through it, so nothing cancels under a strong one.
        grad_q, grad_k = grad_out @ states.mT, self.writes @ grad_states.mT
        from_start, to_end = grad_q * self.decayed_q, grad_k * self.kept_k
        grad_q, grad_k = grad_q.mul_(self.since_start), grad_k.mul_(self.until_end)
        pairs = self._through_pairs(grad_out @ self.writes.mT, self.q, self.scores, grad_q, grad_k)
        if self.is_delta:
            grad_decayed_k, grad_key_scores = -grad_v @ states.mT, (-grad_v @ self.writes.mT).tril_(-1)
            from_start.addcmul_(grad_decayed_k, self.decayed_k)
            grad_k.addcmul_(grad_decayed_k, self.since_start)
            pairs += self._through_pairs(grad_key_scores, self.k, self.key_scores, grad_k, grad_k)
        from_start[..., -1, :] += ((states * grad_states).sum(-1, keepdim=True) * self.whole_decay)[..., 0]
        from_start, to_end = (x.sum_to_size(self.since_start.shape) for x in (from_start, to_end))
        grad_logs = _from_here_on(from_start, -2) + _delayed(to_end.cumsum(-2), 1)
        grad_logs += _from_here_on(pairs, -3).mul_(self.earlier).sum(-2)
        return Operands(*map(self._in_tokens, (grad_q, grad_k, grad_v, grad_logs, grad_beta))), grad_state

    def _through_pairs(
        self, grad: Tensor, x: Tensor, scores: Tensor, grad_x: Tensor, grad_k: Tensor
    ) -> Tensor:
        """Adds to the gradients of the operands of `_score(x)`. Returns those of `pair_decays`' logs."""
        if self.pair_keys is None:
            decayed = grad * self.pair_decays[..., 0]
            grad_x += decayed @ self.k
            grad_k += decayed.mT @ x
            return (grad * scores)[..., None]
        grad_x += (grad[..., None, :] @ self.pair_keys)[..., 0, :]
        decayed = (grad[..., None] * x[..., None, :]).mul_(self.pair_decays)
        grad_k += decayed.sum(-3)
        return decayed.mul_(self.k[..., None, :, :])
