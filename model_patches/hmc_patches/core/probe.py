"""Checks on a tiny input that a module still computes what we are about to compute in its place.

A probe runs on a stand-in with random CPU weights. So it works on a module that is on the meta device,
offloaded or sharded, fires none of its hooks, and draws none of the caller's random numbers.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hmc_patches.compat.accelerate import WRAPPING
from hmc_patches.compat.torch import BUFFERS, CHILDREN, COMPILED_CALL, PARAMETERS, own_children
from hmc_patches.compat.transformers import ATTENTION, selecting
from hmc_patches.core.copies import shallow_clone
from hmc_patches.core.state import PATCH, Probed, UnsupportedError
from hmc_patches.core.swap import stock_class
from hmc_patches.core.weights import without_values

Result = TypeVar("Result")
_TOLERANCE = 2e-4  # of a row's largest value; float32 rounding is a hundred times smaller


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


def once(probed: Probed, key: object, run: Callable[..., Result], *args: object) -> Result:
    """Modules with the same key share a probe that has passed."""
    if key not in probed:
        with probing():
            probed[key] = run(*args)
    return probed[key]


def random(*shape: int, scale: float | Tensor = 1.0) -> Tensor:
    return (torch.randn(shape, dtype=torch.float32) * scale).requires_grad_()


def draw_like(name: str, tensor: Tensor) -> Tensor:
    """A matrix that keeps the size of what it multiplies, or a vector around 1."""
    if tensor.ndim > 1:
        return random(*tensor.shape, scale=tensor.shape[-1] ** -0.5)
    return (1 + 0.3 * torch.randn(tensor.shape, dtype=torch.float32)).requires_grad_(
        isinstance(tensor, nn.Parameter)
    )


def randomized(
    module: nn.Module, draw: Callable[[str, Tensor], Tensor], children: Mapping[str, nn.Module] | None = None
) -> Any:
    """A stock module with the same attributes, and `draw(name, tensor)` for each parameter and buffer.

    `children` are used in place of its own of the same names.
    """
    module = without_values(module)
    changes = vars(nn.Module())  # with no hooks
    for table in (PARAMETERS, BUFFERS):
        changes[table] = {
            name: None if t is None else draw(name, t) for name, t in vars(module)[table].items()
        }
    changes[CHILDREN] = {
        name: children[name] if children and name in children else child and randomized(child, draw)
        for name, child in own_children(module).items()
    }
    return shallow_clone(module, stock_class(module), changes, (*WRAPPING, COMPILED_CALL, PATCH))


def small_config(config: PreTrainedConfig, **changes: object) -> PreTrainedConfig:
    """A copy with eager attention, no dropout, and those of `changes` that it has a field for."""
    config = selecting(config, ATTENTION, "eager")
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


def changed(how: str) -> UnsupportedError:
    """For a module that this release of transformers writes in another way than we know."""
    return UnsupportedError(f"with {version()} {how}")


def mismatch() -> UnsupportedError:
    return changed("it computes something else than our operator does")
