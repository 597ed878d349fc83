"""The files that go with a checkpoint's weights, such as its tokenizer's and its processor's."""

from collections.abc import Iterable
from pathlib import Path

from hmc_hf._quantized.files import INDEX, Source

WEIGHT_FILES = (
    "*.safetensors",
    f"*{INDEX}",
    "*.bin",
    "*.pt",
    "*.pth",
    "*.gguf",
    "*.h5",
    "*.msgpack",
    "*.onnx",
    "adapter_config.json",  # a loader would look for its weights
)
QUANTIZATION_FILES = (
    "hf_quant_config.json",
    "quant_model_description.json",
    "quantize_config.json",
    "quantization_config.json",
    "quant_config.json",
    "recipe.yaml",
)
TEMPLATES = "additional_chat_templates"
#: A tokenizer's settings. Two tokenizers' must not mix, since a reader takes something from each.
TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
VOCABULARIES = ("tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt")
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
)


def templates(folder: Path) -> dict[str, Path]:
    return {f"{TEMPLATES}/{path.name}": path for path in folder.glob(f"{TEMPLATES}/*.jinja")}


def of_tokenizer_and_processor(source: Source) -> dict[str, Path]:
    """Without the files that its tokenizer does not read, and that would override one that is saved later."""
    names = {*TOKENIZER_SETTINGS, *VOCABULARIES, *PROCESSOR_FILES}
    if "added_tokens_decoder" in (source.read_json("tokenizer_config.json") or {}):
        names -= {"special_tokens_map.json", "added_tokens.json"}
    found = {name: Path(path) for name in sorted(names) if (path := source.find(name))}
    return found | templates(next(iter(found.values())).parent) if found else {}


def beside(folder: Path, weights: Iterable[str]) -> tuple[dict[str, Path], list[str]]:
    """Those to copy, by their names, and the names of those that are neither copied nor `weights`."""
    read = {one for path in weights for one in (Path(path).absolute(), Path(path).absolute().parent)}
    copied, left_out = templates(folder), []
    for path in sorted(folder.absolute().iterdir()):
        if path.name in ("config.json", TEMPLATES) or path.name.endswith(INDEX) or path in read:
            continue
        if path.is_file() and not any(map(path.match, WEIGHT_FILES)):
            copied[path.name] = path
        elif not path.name.startswith("."):
            left_out.append(path.name)
    for path in copied.values():
        path.open("rb").close()  # now, and not after the weights
    return copied, left_out
