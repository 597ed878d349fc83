"""Tiny models in 16 bits, which most of torch_npu's operators need, and a few steps of training."""

import contextlib
from functools import partial

import torch

from hmc_kernels import route
from hmc_patches.modules import gates
from hmc_patches.modules.sparse import is_indexer
from tests import tiny_models
from tests.model_parity import tokens, train_step

#: With few heads many of an indexer's scores are exactly 0, and torch_npu has no rule for such ties.
#: SwiGLU's gradient jumps at its limit, so a model that is to be compared in 16 bits keeps away from it.
_SIZES = {"deepseek_v4": {"index_n_heads": 16, "swiglu_limit": 50.0}, "deepseek_v32": {"index_n_heads": 16}}
MODEL_TYPES = (*_SIZES, "qwen3_moe")


def build(model_type, dtype=torch.float16, **overrides):
    """float16 leaves a fault less rounding to hide behind than bfloat16 does."""
    model = tiny_models.build(model_type, dtype, **_SIZES.get(model_type, {}) | overrides)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):  # DeepSeek-V4 keeps some in float32, and then does not run
            module.to(dtype)
    return model


@contextlib.contextmanager
def choosing_alike(model, oracle, most=0.1):
    """In 16 bits a near tie between experts or keys falls either way, and the results then differ wholly.

    So the model must choose as the oracle did for all but a few tokens, and for those is given the oracle's
    choice. Run the oracle first.
    """
    chosen, differences = {}, []

    def note(name, module, args, output):
        chosen.setdefault(name, []).append(output[2] if isinstance(output, tuple) else output)

    def follow(name, module, args, output):
        own = output[2] if isinstance(output, tuple) else output
        wanted = chosen[name].pop(0) if len(chosen[name]) > 1 else chosen[name][0]
        differs = (own.sort().values != wanted.sort().values).any(-1, keepdim=True)
        differences.append(differs.flatten())
        if not isinstance(output, tuple):
            return torch.where(differs, wanted.to(own), own)
        routing = gates._routing(module, gates.GATES[type(module).__name__])
        table = {"hash_table": wanted, "token_ids": torch.arange(len(own))}
        weights = route(output[0], routing, **table, dtype=output[1].dtype, backend="reference")[0]
        return output[0], torch.where(differs, weights, output[1]), torch.where(differs, wanted, own)

    with contextlib.ExitStack() as stack:
        for one, hook in ((oracle, note), (model, follow)):
            for name, module in one.named_modules():
                if gates.recognises(module) or is_indexer(module):
                    stack.enter_context(module.register_forward_hook(partial(hook, name)))
        yield
    assert torch.cat(differences).float().mean() <= most


def assert_close(got, want, tolerance):
    """The gradients count as one vector as well as each by itself: some cancel, and are mostly rounding."""
    assert got.keys() == want.keys()
    names = [name for name in want if name not in ("loss", "logits")]
    got, want = (one | {"all gradients": torch.cat([one[n].flatten() for n in names])} for one in (got, want))
    floor = want["all gradients"].double().norm() / len(names)
    for name in want:
        error, size = (got[name].double() - want[name]).norm(), want[name].double().norm()
        allowed = 3 * tolerance * max(size, floor) if name in names else tolerance * size
        assert error <= allowed, f"{name} is off by {error:.3g} of {size:.3g}"


def train_beside(model, oracle, tolerance, steps=3, length=24, most=0.1, **kwargs):
    """Each step starts from the weights that the model's own gradients gave."""
    for step in range(steps):
        ids = tokens(length=length, seed=step)
        with choosing_alike(model, oracle, most):
            want, got = (train_step(one.train(), ids, **kwargs) for one in (oracle, model))
        assert_close(got, want, tolerance)
        torch.optim.SGD(model.parameters(), lr=0.05).step()
        oracle.load_state_dict(model.state_dict())
