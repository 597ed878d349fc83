import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

from tests import tiny_models

SCRIPTS = Path(__file__).parents[2] / "scripts"


def test_the_support_table_is_up_to_date():
    script = runpy.run_path(str(SCRIPTS / "support_table.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/support_table.py"


def word_tokenizer(text):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    specials = ["<pad>", "<unk>", "<end>"]
    core.train_from_iterator([text], tokenizers.trainers.WordLevelTrainer(special_tokens=specials))
    template = "{% for m in messages %}{{ m.content }} <end> {% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", chat_template=template
    )


@pytest.mark.slow
def test_the_demo_fine_tunes_under_accelerate_launch(tmp_path):
    tiny_models.build("granitemoe").save_pretrained(tmp_path)
    word_tokenizer((SCRIPTS / "demo_chats.jsonl").read_text()).save_pretrained(tmp_path)
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1"]
    options = ["--model", tmp_path, "--steps", "12", "--learning-rate", "1e-2"]
    done = subprocess.run([*launch, SCRIPTS / "demo.py", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"(\d+) of \1 modules patched", done.stdout)
    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", done.stdout)]
    assert len(losses) == 12 and losses[-1] < losses[0] - 0.5


@pytest.mark.slow
def test_a_trained_indexer_covers_more_of_the_dense_attention():
    results = runpy.run_path(str(SCRIPTS / "indexer_demo.py"))["run"](language_steps=30, indexer_steps=20)
    before, after = results["untrained"], results["after sparse"]
    assert after["indexer loss"] < 0.6 * before["indexer loss"]
    assert before["covered"] + 0.1 < after["covered"] <= results["best picks"]["covered"]
