"""A tokenizer of single characters, built in memory."""

import string

import tokenizers
import transformers

SPECIAL = ("<pad>", "<unk>", "<s>", "<|im_start|>", "<|im_end|>", "</s>")
CHAT_TEMPLATE = (
    "{% if tools %}{{ '<|im_start|>tools\\n' + (tools | tojson) + '<|im_end|>\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def tiny_tokenizer(chat_template=CHAT_TEMPLATE):
    """Has 106 ids. Its turns end with `<|im_end|>`, which is not its EOS, and it adds no BOS."""
    vocabulary = {token: number for number, token in enumerate([*SPECIAL, *string.printable])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(list(SPECIAL))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=chat_template,
    )
