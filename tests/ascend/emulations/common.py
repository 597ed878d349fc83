"""The current chip, the checks and the garbage that all emulations share."""

import collections

import torch

CHIPS = ("A2", "A3", "A5")
HALF = (torch.bfloat16, torch.float16)
FLOATS = (*HALF, torch.float32)
INF = 2**63 - 1

calls = collections.Counter()
_generator = torch.Generator()
_chip = "A5"


class ContractError(BaseException):
    """A call broke a documented limit. It is no `Exception`, so that no fallback can swallow it."""


def chip():
    return _chip


def reset(new_chip):
    global _chip
    if new_chip not in CHIPS:
        raise ValueError(f"The chip must be one of {CHIPS}, not {new_chip!r}")
    _chip = new_chip
    calls.clear()
    _generator.manual_seed(0)


def require(condition, message):
    if not condition:
        raise ContractError(message)


def one_of(name, value, *allowed):
    require(value in allowed, f"{name} must be one of {allowed}, not {value!r}")


def on_chips(*chips):
    require(_chip in chips, f"available on {', '.join(chips)}, not on {_chip}")


def absent(**options):
    for name, value in options.items():
        require(value is None or (isinstance(value, list) and not value), f"{name} is not supported")


def check(name, tensor, dtypes, shape=None, *, contiguous=False, empty=False):
    """`dtypes` is one dtype or a tuple of them. None in `shape` stands for any size."""
    require(isinstance(tensor, torch.Tensor), f"{name} must be a tensor")
    one_of(f"the dtype of {name}", tensor.dtype, *(dtypes if isinstance(dtypes, tuple) else (dtypes,)))
    if shape is not None:
        fits = tensor.dim() == len(shape) and all(
            wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
        )
        require(fits, f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}")
    require(empty or tensor.numel(), f"{name} must not be empty")
    require(not contiguous or tensor.is_contiguous(), f"{name} must be contiguous")


def within(name, tensor, low, high):
    require(((tensor >= low) & (tensor < high)).all(), f"{name} must lie in [{low}, {high})")


def spans(name, ends, total):
    """The (start, end) pairs of a list of cumulative ends, which must cover `total` rows."""
    pairs = list(zip([0, *ends], ends, strict=False))
    require(all(start <= end for start, end in pairs), f"{name} must not be negative or decrease")
    require(ends and ends[-1] == total, f"{name} must cover all {total} rows, but its ends are {ends}")
    return pairs


def garbage(shape, dtype=torch.float32):
    """Half of the floats are NaN, so multiplying by a mask does not hide them. So are half of the bytes."""
    if dtype.is_floating_point:
        values, poison = 1e3 * torch.randn(shape, generator=_generator, dtype=torch.float32), torch.nan
    else:
        values, poison = torch.randint(1, 255, shape, generator=_generator), 255
    values.view(-1)[::2] = poison
    return values.to(dtype)


def or_garbage(specified, values):
    return values if specified.all() else values.where(specified, garbage(values.shape, values.dtype))


def shuffled(count):
    return torch.randperm(count, generator=_generator)


def top_k(scores, k):
    """The indices of the k best, best first. Ties go to the higher index, against the project's own rule."""
    order = scores.flip(-1).argsort(dim=-1, descending=True, stable=True)
    return scores.shape[-1] - 1 - order[..., :k]
