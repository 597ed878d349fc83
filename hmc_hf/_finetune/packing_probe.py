"""Finds a way to tell a model where packed examples end, such that they do not see each other."""

from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from hmc_hf._finetune.batches import boundaries

_LENGTH = 128  # of an example; kernels' blocks divide it, so an example is rounded alike wherever it lies


class Verdict(NamedTuple):
    """
    Attributes:
        unsupported_reason: Why the examples cannot be packed.
        flat: The model needs all examples in one row, with their offsets. Positions that restart will not do.
    """

    unsupported_reason: str | None
    flat: bool = False


def _leak(model: PreTrainedModel, device: torch.device, flat: bool) -> str | None:
    """Swaps the examples around a middle one. The first order runs twice, to learn what chance does."""
    vocabulary, generator = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    # The middle of a vocabulary is ordinary text. Its ends have padding and the places of images.
    examples = torch.randint(vocabulary // 4, vocabulary // 2, (3, _LENGTH), generator=generator).to(device)
    positions = torch.arange(_LENGTH, device=device).repeat(1, 3)
    call = {"position_ids": positions, "use_cache": False} | (boundaries(positions) if flat else {})
    try:
        one, other, again = (
            model(input_ids=ids.view(1, -1), **call).logits[0, _LENGTH:-_LENGTH].float().nan_to_num(0, 0, 0)
            for ids in (examples, examples.flip(0), examples)
        )
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        return f"this model fails on a packed row ({type(error).__name__}: {error})"
    noise = (one - again).abs().max() + 5e-6 * one.abs().max()
    return (
        "in this model, packed examples would see each other"
        if (one - other).abs().max() > 4 * noise
        else None
    )


@torch.no_grad()
def probe(model: PreTrainedModel, device: torch.device, flat: bool = False) -> Verdict:
    """With `flat`, it tries only one row."""
    training = model.training
    model.eval()
    try:
        if not flat and _leak(model, device, flat=False) is None:
            return Verdict(None)
        return Verdict(_leak(model, device, flat=True), flat=True)
    finally:
        model.train(training)
