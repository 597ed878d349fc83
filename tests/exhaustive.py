"""Slow cases that the usual run leaves out, to keep CI under 20 minutes. Each has like ones that stay in."""

import os

#: Set this to run them, and all that the tests of Triton have no time for.
EVERYTHING = "HMC_TEST_EVERYTHING"
_CASES = {
    "test_training_at_three_lengths_and_then_generating": ("deepseek_v3", "gpt_oss"),
    "test_it_equals_one_process": ("fsdp4-lora", "experts4-full", "experts2x2-lora"),
    "test_when_one_process_dies_the_others_fail_and_the_run_resumes": ("fsdp-lora", "experts-full"),
    "test_deepseek_v4_with_its_indexers_packing_and_checkpointing": ("experts-indexer",),
    "test_the_estimates_formulas_give_what_a_run_holds_and_sends": ("2-2-full", "4-2-lora"),
}


def is_left_out(item):
    name, _, case = item.name.removesuffix("]").partition("[")
    return case in _CASES.get(name, ()) and not os.environ.get(EVERYTHING)
