import runpy
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


def test_the_support_table_is_up_to_date():
    script = runpy.run_path(str(SCRIPTS / "support_table.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/support_table.py"


@pytest.mark.sweep
@pytest.mark.slow
def test_a_trained_indexer_covers_more_of_the_dense_attention():
    results = runpy.run_path(str(SCRIPTS / "indexer_demo.py"))["run"](language_steps=30, indexer_steps=20)
    before, after = results["untrained"], results["after sparse"]
    assert after["indexer loss"] < 0.6 * before["indexer loss"]
    assert before["covered"] + 0.1 < after["covered"] <= results["best picks"]["covered"]
