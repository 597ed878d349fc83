"""The work that is timed. Every step sees new text, so that the routing changes as it does in real use."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hmc_hf import patch_report

PROMPT_TOKENS, NEW_TOKENS = 16, 48
_RECORDED_TOKENS = 512
_STEP_SIZE = 2.0**-11  # a few steps of bfloat16, for weights of about 0.02


@dataclass(frozen=True)
class Work:
    """
    Attributes:
        step: What is timed.
        tokens: The tokens that one step processes.
        forward: The forward pass alone, where the step has a backward pass.
        flop: The arithmetic in one step, where it is known.
        bytes_moved: What one step must read and write, where that can bound it.
    """

    step: Callable[[], object]
    tokens: int
    forward: Callable[[], Tensor] | None = None
    flop: int | None = None
    bytes_moved: int | None = None


def modules_of(model: nn.Module, *kinds: str) -> list[nn.Module]:
    return [model.get_submodule(row.module) for row in patch_report(model).rows if row.kind in kinds]


def _batches(text: Tensor, tokens: int) -> Iterator[Tensor]:
    positions = torch.arange(tokens, device=text.device)
    return (text[(start + positions) % len(text)][None] for start in itertools.count(0, tokens))


def train(model: PreTrainedModel, text: Tensor, tokens: int, rows: int = 1) -> Work:
    batches = _batches(text, tokens)

    def forward() -> Tensor:
        ids = next(batches).view(rows, -1)
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    def step() -> None:
        model.zero_grad()
        forward().backward()

    model.train()
    return Work(step, tokens, forward)


def expert_losses(model: PreTrainedModel, tokens: int, steps: int, rows: int = 1) -> list[float]:
    """The losses on one batch of noise, while only the experts learn it. The same seed gives every side it.

    A step follows the gradients' signs, which needs no optimizer's memory, and is not lost in 16 bits.
    """
    generator, losses = torch.Generator().manual_seed(0), []
    ids = torch.randint(
        model.config.get_text_config().vocab_size, (rows, tokens // rows), generator=generator
    )
    for _ in range(steps):
        loss = model(input_ids=ids.to(model.device), labels=ids.to(model.device), use_cache=False).loss
        loss.backward()
        losses.append(loss.item())
        with torch.no_grad():
            for stack in (weight for weight in model.parameters() if weight.ndim == 3):
                stack.sub_(stack.grad.sign(), alpha=_STEP_SIZE)
        model.zero_grad()
    return losses


def prefill(model: PreTrainedModel, text: Tensor, tokens: int) -> Work:
    batches = _batches(text, tokens)
    return Work(torch.inference_mode()(lambda: model(input_ids=next(batches), logits_to_keep=1)), tokens)


def decode(model: PreTrainedModel, text: Tensor, tokens: int) -> Work:
    prompts = _batches(text, PROMPT_TOKENS)
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    return Work(lambda: model.generate(input_ids=next(prompts), **options), NEW_TOKENS)


def _expert_calls(model: PreTrainedModel, text: Tensor) -> list[tuple[nn.Module, list[Tensor]]]:
    """Each expert block, with the (x, indices, weights) that it gets on real text."""
    calls = []
    hooks = [
        module.register_forward_pre_hook(
            lambda block, args, kwargs: calls.append((block, [*args, *kwargs.values()])), with_kwargs=True
        )
        for module in modules_of(model, "experts")
    ]
    with torch.no_grad():
        model(input_ids=next(_batches(text, _RECORDED_TOKENS)), logits_to_keep=1, use_cache=False)
    for hook in hooks:
        hook.remove()
    if not calls or any(len(inputs) != 3 for _, inputs in calls):
        raise ValueError("this model has no expert blocks behind transformers' experts interface")
    return calls


def _one_expert(block: nn.Module) -> list[Tensor]:
    return [stack[0] for stack in block.parameters() if stack.ndim >= 3]


def experts_train(model: PreTrainedModel, text: Tensor, tokens: int) -> Work:
    """One expert block a step, forward and backward, going through the layers."""
    rows = torch.arange(tokens, device=text.device) % _RECORDED_TOKENS
    calls = _expert_calls(model, text)
    blocks = itertools.cycle(calls)

    def forward() -> Tensor:
        block, (x, indices, weights) = next(blocks)
        return block(x[rows].requires_grad_(), indices[rows], weights[rows].requires_grad_())

    def step() -> None:
        model.zero_grad()
        y = forward()
        y.backward(torch.ones_like(y))

    block, (_, indices, _) = calls[0]
    flop = 6 * tokens * indices.shape[1] * sum(matrix.numel() for matrix in _one_expert(block))
    return Work(step, tokens, forward, flop=flop)


def experts_decode(model: PreTrainedModel, text: Tensor, tokens: int) -> Work:
    """One token through every expert block in turn, so that no weight stays in cache."""
    calls, positions = _expert_calls(model, text), itertools.cycle(range(_RECORDED_TOKENS))

    @torch.inference_mode()
    def step() -> None:
        at = next(positions)
        for block, inputs in calls:
            block(*(tensor[at : at + 1] for tensor in inputs))

    read = sum(inputs[1].shape[1] * matrix.nbytes for block, inputs in calls for matrix in _one_expert(block))
    return Work(step, 1, bytes_moved=read)


WORKLOADS: dict[str, Callable[[PreTrainedModel, Tensor, int], Work]] = {
    "train": train,
    "prefill": prefill,
    "decode": decode,
    "experts-train": experts_train,
    "experts-decode": experts_decode,
}
#: Their size does not follow the token count that is asked for.
FIXED_SIZE = ("decode", "experts-decode")
