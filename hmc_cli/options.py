"""The values that options take. Those that `hmc_kernels` and `hmc_patches` own are repeated, under a test."""

import re

FORMATS = ("mxfp8", "int4", "int8", "nvfp4", "mxfp4")
ACTIVATIONS = ("int8",)
DTYPES = ("bfloat16", "float16", "float32")
BACKENDS = ("reference", "cpu", "triton", "ascend")
BUILDS = ("avx512_bf16", "avx512", "avx2", "portable")
INDEXER_MODES = ("dense", "sparse")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
#: A DeepSeek-V4 of 0.45 billion random weights, with every kind of layer.
V4_MINI = "v4-mini"
#: Models with random weights: that one, and four layers each of Qwen3.5-35B-A3B and Granite 4.0 H Tiny.
BUILT_IN = (V4_MINI, "qwen3.5-mini", "granite4-mini")
WORKLOADS = ("train", "prefill", "decode", "experts-train", "experts-decode", "boundary")
STOCK_SIDES, PEERS = ("grouped_mm", "eager"), ("compiled", "liger")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MAX_RECORDS, VERIFIED_TOKENS = 1 << 18, 256
#: The exit statuses of `replay`.
AGREES, FAILED, DIFFERS = 0, 1, 3

AUTO = "auto"
MAX_RESIDENT_HELP = "leave the experts on disk, and hold at most this much of them, such as 4GB, or auto"
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?")


def parse_size(value: object) -> int | None:
    """In bytes, or None for "auto". As in transformers, a GB is 10^9 bytes and a GiB 2^30."""
    if value == AUTO:
        return None
    is_plain = isinstance(value, int | float | str) and not isinstance(value, bool)
    text = f"{value:.0f}" if isinstance(value, float) else str(value)
    if not (is_plain and (found := _SIZE.fullmatch(text.strip().upper())) and float(found[1])):
        raise ValueError(
            f'max_resident must be "auto", a size such as "4GB", or a count of bytes, not {value!r}'
        )
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))
