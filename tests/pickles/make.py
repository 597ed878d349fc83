"""Writes a set of samples with whichever hmc_hf is on the path: `python tests/pickles/make.py FOLDER`.

The sets here are what releases wrote: never regenerate them. A change of what a pickle holds adds a set.
"""

import io
import lzma
import sys
import warnings
from pathlib import Path

import peft
import torch

import hmc_hf
import hmc_kernels

sys.path.append(str(Path(__file__).parents[1]))
import tiny_models

IDS = torch.arange(10, 34).view(2, 12)


def build(model_type, **overrides):
    """With weights of three values, which compress well."""
    model = tiny_models.build(model_type, **overrides)
    for weight in model.parameters():
        if weight.ndim > 1 and weight.numel() > 1024:
            size = weight.data.std()
            weight.data = (weight.data / size).mul(0.4).round().clamp(-1, 1).add(0.0) * 2 * size
    return model


def with_lora(model):
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def models():
    patch, quantize = hmc_hf.patch_model, hmc_hf.quantize_model
    granite = lambda: build("granitemoe", num_hidden_layers=1)  # noqa: E731
    yield "fused_loss", patch(granite(), fused_loss=True)
    yield "indexer", patch(build("deepseek_v4"), train_indexer="sparse")
    yield "latent", patch(build("deepseek_v32"), backend="reference")
    yield "mxfp8_training", patch(granite(), mxfp8=True)
    yield "mxfp8", patch(quantize(build("qwen3_moe", num_hidden_layers=1)))
    sample = "tests/checkpoints/mxfp4_gpt_oss"  # relative, because the model keeps it
    yield "mxfp4", patch(hmc_hf.from_pretrained(sample, dtype=torch.float32))
    yield (
        "int4",
        patch(quantize(build("granitemoe", num_hidden_layers=1, tie_word_embeddings=True), format="int4")),
    )
    yield "lora", with_lora(patch(granite()))
    yield "lora_on_mxfp8", with_lora(patch(quantize(granite())))


def run_kernels(x, gate, experts, boundary, quantized):
    _, weights, indices = gate(x)
    streams = [t for t in boundary(x.view(1, 5, 4, 8)) if t is not None]
    return [experts(x, indices, weights), *streams, quantized.dequantize()]


def samples():
    for name, model in models():
        with torch.no_grad():
            logits = model.eval()(input_ids=IDS, use_cache=False).logits[:, -2:].clone()
        out = model.train()(input_ids=IDS, labels=IDS, use_cache=False)
        sample = {"model": model, "ids": IDS, "logits": logits, "loss": out.loss.detach()}
        if "indexer_loss" in out:
            sample["output"] = type(out)(indexer_loss=out.indexer_loss.detach())
        yield name, sample | {"report": hmc_hf.patch_report(model)}
    x, gate = torch.randn(5, 32), hmc_kernels.Gate(32, 4, hmc_kernels.Routing(top_k=2))
    modules = (
        gate,
        hmc_kernels.Experts(32, 8, 4),
        hmc_kernels.HyperBoundary(8),
        hmc_kernels.mxfp8_quantize(x),
    )
    with torch.no_grad():
        yield "kernels", {"modules": modules, "x": x, "outputs": run_kernels(x, *modules)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for name, sample in samples():
        torch.save(sample, buffer := io.BytesIO())
        Path(sys.argv[1], f"{name}.pt.xz").write_bytes(lzma.compress(buffer.getvalue()))
