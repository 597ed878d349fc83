"""Compares an operator, and every gradient of it, with float64 autograd."""

import torch

#: The largest error allowed in any one value, as a share of the tensor's largest value.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def assert_near(got, want, tolerance, name="the result", floor=0.0):
    """`floor` stands for the largest value where the true result is zero by cancellation."""
    assert got.shape == want.shape, f"{name} has shape {got.shape}, not {want.shape}"
    if want.numel():
        got, want = got.detach().double(), want.detach().double()
        error, size = float((got - want).abs().max()), max(float(want.abs().max()), floor)
        assert error <= tolerance * size, f"{name} is off by {error:.3g}, where values reach {size:.3g}"


def relative_error(got, want):
    return float((got.detach().double() - want.detach()).norm() / want.detach().norm())


def with_gradients(function, inputs, widen=False):
    """The outputs of `function(**inputs)` and the gradients of a random sum of them, by name."""
    leaves = {
        name: (value.double() if widen else value).detach().requires_grad_()
        for name, value in inputs.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    }
    outputs = function(**inputs | leaves)
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    generator = torch.Generator().manual_seed(1)
    # Multiples of 1/16, which every dtype holds exactly.
    seeds = [(16 * torch.randn(out.shape, generator=generator)).round().div(16).to(out) for out in outputs]
    grads = torch.autograd.grad(outputs, list(leaves.values()), seeds, materialize_grads=True)
    results = {f"output {i}": out.detach() for i, out in enumerate(outputs)}
    return results | {f"gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}


def assert_matches(function, oracle, inputs, dtype, floors=None):
    """`floors` are for the gradients of the inputs that it names, or for "output"."""
    got, want = with_gradients(function, inputs), with_gradients(oracle, inputs, widen=True)
    assert got.keys() == want.keys()
    for name in want:
        floor = (floors or {}).get(name.removeprefix("gradient of ").partition(" ")[0], 0.0)
        assert_near(got[name], want[name], TOLERANCE[dtype], name, floor)
    return got


def assert_same_on_any_threads(function, inputs):
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(with_gradients(function, inputs))
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
