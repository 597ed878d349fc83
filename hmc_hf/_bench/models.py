"""The model that a benchmark runs, and the text that it gets."""

from pydoc_data.topics import topics
from typing import Any

import psutil
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from hmc_cli.options import BUILT_IN
from hmc_hf._from_pretrained import check_files, load_base, with_adapter
from hmc_hf._loading import auto_class, check_size, config_file, meta_model, read_config, read_tokenizer
from hmc_hf._named import Named, resolve
from hmc_hf._quantize import quantize_model
from hmc_hf._quantized import formats, reading
from hmc_hf._quantized.files import Source

_SPARSE = "compressed_sparse_attention"
_V4_MINI = {
    "model_type": "deepseek_v4",
    "vocab_size": 8192,
    "hidden_size": 1024,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", _SPARSE, "heavily_compressed_attention", _SPARSE],
    "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 512,
    "num_attention_heads": 16,
    "head_dim": 256,
    "partial_rotary_factor": 0.125,
    "q_lora_rank": 256,
    "o_groups": 4,
    "o_lora_rank": 256,
    "index_n_heads": 16,
    "index_head_dim": 64,
    "index_topk": 128,
    "sliding_window": 128,
    "hc_mult": 4,
}
_QWEN3_5_MINI = {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 8192,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_GRANITE4_MINI = {
    "model_type": "granitemoehybrid",
    "vocab_size": 8192,
    "hidden_size": 1536,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "position_embedding_type": "nope",
    "mamba_n_heads": 48,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "mamba_n_groups": 1,
    "num_local_experts": 64,
    "num_experts_per_tok": 6,
    "intermediate_size": 512,
    "shared_intermediate_size": 1024,
}
_FIELDS: dict[str, Any] = dict(zip(BUILT_IN, (_V4_MINI, _QWEN3_5_MINI, _GRANITE4_MINI), strict=True))


def manual_tokens(tokenizer: "transformers.PreTrainedTokenizerBase") -> Tensor:
    """Python's own manual: real text that needs no download."""
    return torch.tensor(tokenizer("\n".join(topics[key] for key in sorted(topics))).input_ids)


def config_of(name: str) -> PreTrainedConfig:
    return transformers.AutoConfig.for_model(**_FIELDS[name]) if name in BUILT_IN else read_config(name)


def named_by(name: str, base: str | None = None) -> Named:
    return Named(name) if name in BUILT_IN and base is None else resolve(name, base)


def is_packed(named: Named, random_weights: bool) -> bool:
    return not random_weights and bool(
        named.format or formats.detect(Source(named.weights, {}), config_of(named.weights))
    )


def check(named: Named, dtype: torch.dtype, random_weights: bool, device: str = "cpu") -> None:
    """Refuses what `load` would fail on, as far as small files and headers show it."""
    config, source = config_of(named.weights), Source(named.weights, {})
    if random_weights and named.adapter:
        raise ValueError(f"{named.adapter.name} is an adapter: give --random-weights its base model")
    entries = {} if random_weights else check_files(source, config, {})
    model = meta_model(config, len(entries), auto_class(config))
    if entries:
        check_size(model, entries)
        reading.check_shapes(model, entries)
        read_tokenizer(named.tokenizer)
    needed = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers())) * dtype.itemsize
    if random_weights and device == "cpu" and needed > (memory := psutil.virtual_memory().total):
        raise ValueError(
            f"{config_file(config)} describes {needed / 1e9:,.0f} GB of weights, and this machine has "
            f"{memory / 1e9:,.0f} GB of memory: give it fewer layers"
        )


def _random_model(config: PreTrainedConfig, dtype: torch.dtype, device: str) -> PreTrainedModel:
    with torch.device(device):
        drawn = auto_class(config).from_config(config, dtype=dtype)
    weights = drawn.state_dict()
    for name, table in weights.items():
        if name.endswith("tid2eid"):  # a new hash table sends every token to expert 0
            experts = len(weights[name.replace("tid2eid", "weight")])
            table.copy_(torch.rand(len(table), experts, device=device).topk(table.shape[1]).indices)
    # Loading them leaves in float32 the parameters that a checkpoint would have so.
    placed = {} if device == "cpu" else {"device_map": device}  # which needs accelerate
    return drawn.from_pretrained(None, config=config, state_dict=weights, dtype=dtype, **placed)


def add_lora(model: PreTrainedModel, rank: int) -> None:
    """In place, on the experts and on attention's projections. All else is frozen."""
    import peft

    stacks, projections = ["experts.gate_up_proj", "experts.down_proj"], [f"{name}_proj" for name in "qkvo"]
    peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=projections, target_parameters=stacks))


def load(
    name: str | Named,
    dtype: torch.dtype,
    random_weights: bool,
    device: str = "cpu",
    max_resident: str | None = None,
    dequantized: bool = False,
) -> tuple[PreTrainedModel, Tensor]:
    """The model on `device`, and token ids for it: Python's own manual, or noise for random weights."""
    named = Named(name) if isinstance(name, str) else name
    config = config_of(named.weights)
    if random_weights:
        model = _random_model(config, dtype, device)
        if named.format:
            quantize_model(model, format=named.format)
        return model, torch.randint(config.get_text_config().vocab_size, (1 << 18,))
    if max_resident or is_packed(named, False):
        model = load_base(named, max_resident, dtype=dtype, trust_remote_code=False)[0]
        model = model.dequantize() if dequantized else model
    else:
        model = auto_class(config).from_pretrained(named.weights, dtype=dtype)
    if named.adapter:
        model = with_adapter(model, named.adapter.name, is_trainable=True).get_base_model()
    text = manual_tokens(read_tokenizer(named.tokenizer))
    if len(text.unique()) < 2:
        raise ValueError(f"{named.tokenizer} has no usable tokenizer: add one, or pass --random-weights")
    return model.to(device), text
