"""`--push-to-hub`. Trainer's own writes into the output folder, and uploads the user's files with ours."""

import glob
from pathlib import Path

from huggingface_hub import HfApi
from transformers import TrainingArguments

from hmc_hf._finetune.optimizer_state import MOMENTS
from hmc_hf._finetune.ranks import say
from hmc_hf._finetune.record import PROGRESS, RECORD, Record


def _upload(training: TrainingArguments, repo: str, folder: Path, message: str, place: str = "") -> None:
    record = Record.read(folder)
    assert record is not None
    names = [RECORD, *record.files]
    if not place and not record.finished:  # of a checkpoint, only the model
        names = [
            n for n in record.files if not n.endswith((".pt", ".pth", PROGRESS)) and not n.startswith(MOMENTS)
        ]
    try:
        HfApi(token=training.hub_token).upload_folder(
            repo_id=repo,
            folder_path=folder,
            path_in_repo=place,
            commit_message=message,
            revision=training.hub_revision,
            allow_patterns=list(map(glob.escape, names)),
        )
    except Exception as error:  # the hub's client and its HTTP library each have their own
        raise OSError(
            f"{folder} is whole, but --push-to-hub failed ({error}): upload it with hf upload"
        ) from error


def push_checkpoint(training: TrainingArguments, repo: str, checkpoint: Path) -> None:
    """A failure does not stop the run."""
    strategy, message = training.hub_strategy.value, f"Training in progress, {checkpoint.name}"
    places = {"checkpoint": ["", "last-checkpoint"], "all_checkpoints": ["", checkpoint.name], "end": []}
    try:
        for place in places.get(strategy, [""]):
            _upload(training, repo, checkpoint, message, place)
    except OSError as error:
        say(f"{error}.")


def push_result(training: TrainingArguments, repo: str) -> None:
    _upload(training, repo, Path(training.output_dir), "End of training")
