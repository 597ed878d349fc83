"""torch_npu's queue of operators. One that fails inside it ends it, and all later ones are dropped."""

import os

VARIABLE = "TASK_QUEUE_ENABLE"


def checks_arguments() -> bool:
    """Whether a call's arguments are checked only inside the queue, so that a refusal ends it too."""
    return os.environ.get(VARIABLE, "").strip() == "2"


def fatal_reason(error: Exception) -> str | None:
    """Why nothing may run on the NPU after this error, if so."""
    said = str(error)
    # A kernel that CANN lacks is found missing before its call is queued.
    queued = checks_arguments() and type(error) is RuntimeError and "not in libopapi.so" not in said
    if not queued and "exits for this inner error" not in said:
        return None
    way_out = f"Under {VARIABLE}=1, a call that is refused runs on the reference backend instead"
    return "torch_npu's task queue has ended, and drops all later operators, so this process must stop. " + (
        way_out if checks_arguments() else "ASCEND_LAUNCH_BLOCKING=1 shows which operator failed"
    )
