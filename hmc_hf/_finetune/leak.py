"""Finds out whether the examples in a packed row would see each other."""

from typing import Any

import torch

_FIRST, _SECOND = 37, 24  # the examples' lengths, which no window or block divides


def packing_obstacle(model: Any, device: torch.device) -> str | None:
    """Runs one example behind two different ones, and behind the first again to learn what rounding does."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.config.get_text_config().vocab_size
    # The middle of a vocabulary is ordinary text. Its ends have padding and the places of images.
    ids = torch.randint(vocabulary // 4, vocabulary // 2, (3, _FIRST + _SECOND), generator=generator)
    ids[1, _FIRST:], ids[2] = ids[0, _FIRST:], ids[0]
    positions = torch.cat((torch.arange(_FIRST), torch.arange(_SECOND))).repeat(3, 1)
    training = model.training
    try:
        with torch.no_grad():
            output = model.eval()(
                input_ids=ids.to(device), position_ids=positions.to(device), use_cache=False
            )
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        return f"this model fails on a packed row ({type(error).__name__}: {error})"
    finally:
        model.train(training)
    one, other, again = output.logits[:, _FIRST:].float().nan_to_num(0, 0, 0)
    noise = (one - again).abs().max() + 2e-6 * one.abs().max()
    if (one - other).abs().max() > 4 * noise:
        return "in this model, packed examples would see each other"
    return None
