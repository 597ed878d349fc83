"""Checks on a tiny input that a module still computes what we are about to compute in its place.

A probe runs on a stand-in with random CPU weights. So it works on a module that is on the meta device,
offloaded or sharded, fires none of its hooks, and draws none of the caller's random numbers.
"""

import contextlib
import copy as copying
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hmc_patches.core.state import PATCH, UnsupportedError
from hmc_patches.core.swap import stock_class
from hmc_patches.core.weights import without_values

_TOLERANCE = 2e-4  # of a row's largest value; float32 rounding is a hundred times smaller
_NOT_COPIED = {*vars(nn.Module()), "forward", "_old_forward", "_hf_hook", "_compiled_call_impl", PATCH}


def version() -> str:
    return f"transformers {transformers.__version__}"


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Plain float32 autograd on the CPU, whatever the caller's modes. A failure leaves the module stock."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        torch.default_generator.manual_seed(0)
        try:
            yield
        except UnsupportedError:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"a probe failed with {version()}: {type(error).__name__}: {error}"
            ) from error


def random(*shape: int, scale: float | Tensor = 1.0) -> Tensor:
    return (torch.randn(shape, dtype=torch.float32) * scale).requires_grad_()


def draw_like(name: str, tensor: Tensor) -> Tensor:
    """A matrix that keeps the size of what it multiplies, or a vector around 1."""
    if tensor.ndim > 1:
        return random(*tensor.shape, scale=tensor.shape[-1] ** -0.5)
    return (1 + 0.3 * torch.randn(tensor.shape, dtype=torch.float32)).requires_grad_(
        isinstance(tensor, nn.Parameter)
    )


def stand_in(
    module: nn.Module, draw: Callable[[str, Tensor], Tensor], children: Mapping[str, nn.Module] | None = None
) -> Any:
    """A stock module with the same attributes, and `draw(name, tensor)` for each parameter and buffer.

    `children` are used in place of its own of the same names.
    """
    module = without_values(module)
    copy: nn.Module = object.__new__(stock_class(module))
    nn.Module.__init__(copy)
    vars(copy).update({name: value for name, value in vars(module).items() if name not in _NOT_COPIED})
    for source, target in ((module._parameters, copy._parameters), (module._buffers, copy._buffers)):
        target.update({name: None if t is None else draw(name, t) for name, t in source.items()})
    for name, child in module._modules.items():
        copy._modules[name] = (
            children[name] if children and name in children else child and stand_in(child, draw)
        )
    return copy


def small_config(config: Any, **changes: Any) -> Any:
    """A copy with eager attention, no dropout, and those of `changes` that it has a field for."""
    config = copying.copy(config)
    config._attn_implementation_internal = "eager"  # the public setter would reach shared sub-configs
    for name, value in {"attention_dropout": 0.0, "output_attentions": False, **changes}.items():
        if hasattr(config, name):
            setattr(config, name, value)
    return config


def _with_gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    loss = sum(
        (out * torch.randn(out.shape, generator=generator, dtype=torch.float32)).sum() for out in outputs
    )
    return [*outputs, *torch.autograd.grad(loss, inputs, allow_unused=True, materialize_grads=True)]  # type: ignore[arg-type]


def _close(got: Tensor, want: Tensor) -> bool:
    if got.shape != want.shape or got.dtype != want.dtype:
        return False
    size = want.abs().amax(-1, keepdim=True) + 1e-2 * want.abs().mean()
    return bool(((got - want).abs() <= _TOLERANCE * size).all())


def compare(
    module: nn.Module,
    stock: Callable[[], Sequence[Tensor]],
    ours: Callable[[], Sequence[Tensor]],
    inputs: Sequence[Tensor],
) -> None:
    """Raises unless both give the same outputs and gradients, in training and in evaluation."""
    leaves = [t for t in (*inputs, *module.parameters()) if t.requires_grad]
    for training in (True, False):
        module.train(training)
        pairs = zip(_with_gradients(ours(), leaves), _with_gradients(stock(), leaves), strict=True)
        if not all(_close(got, want) for got, want in pairs):
            raise mismatch()


def mismatch() -> UnsupportedError:
    return UnsupportedError(f"with {version()} it computes something else than our operator does")
