"""Checks what a job that says it is done has sent, before anything is built on it. A machine may be faulty,
or somebody else's."""

from django.conf import settings
from pydantic import ValidationError
from safetensors import SafetensorError

from machines.files import store
from machines.models import Job, JobFile, StoredFile
from nodeagent.protocol import adapter, calls, checkpoint, exporting
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.specs import ADAPTER, ANSWERS, PAUSED, SHOWN_REASONING, Answer
from training.models.searches import is_run

MOST_NATS = 1e9  # a million tokens, each as unlikely as a float can say
GGUF = b"GGUF"


def check_adapter(job: Job) -> None:
    if job.summary.step is None:
        raise Refusal("It does not say which step its weights are from.")
    if is_run(job):
        check_pause(job)
        return
    with store.on_disk(output(job, ADAPTER)) as path:
        adapter.require_sound(path, settings.MAX_FILE_BYTES)


def check_pause(job: Job) -> None:
    """A run of a search leaves a checkpoint in place of an adapter."""
    if not 0 <= (job.summary.validation_loss or 0) <= MOST_NATS:
        raise Refusal("The validation loss that it gives is impossible.")
    with store.on_disk(output(job, PAUSED)) as path:
        try:
            step = checkpoint.load(path)[0].progress.step
        except (SafetensorError, ValueError, TypeError, KeyError):
            raise Refusal(f"{PAUSED} is not a checkpoint.") from None
    if step != job.summary.step or not 0 < step <= job.spec["pause_at"]:
        raise Refusal(f"{PAUSED} is not from the step at which it was to pause.")


def check_answers(job: Job) -> None:
    checked_answers(job, job.sitting.exam.row_count, job.sitting.exam.answer_limit)


def checked_answers(job: Job, rows: int, limit: int) -> list[Answer]:
    file = output(job, ANSWERS)
    if not job.summary.revision:
        raise Refusal("It does not say which revision of the student answered.")
    most = 6 * (limit + SHOWN_REASONING) + limit  # JSON takes up to six bytes for one
    if file.size > rows * (most + 1024):
        raise Refusal(f"{ANSWERS} is larger than the exam's answer limit allows.")
    with file.open() as lines:
        try:
            answers = list(map(Answer.model_validate_json, iter(lines.readline, b"")))
        except ValidationError:
            raise Refusal(f"{ANSWERS} has a line that is not an answer.") from None
    if sorted(answer.row for answer in answers) != list(range(rows)):
        raise Refusal(f"{ANSWERS} does not answer each of the exam's {rows:,} rows once.")
    for answer in answers:
        if not all(
            0 <= (n or 0) <= MOST_NATS for n in (answer.nats, answer.rejected_nats, answer.reference_tokens)
        ):
            raise Refusal(f"The loss that it gives for row {answer.row + 1:,} is impossible.")
        if not all(calls.checked(call.name, call.arguments) for call in answer.calls or []):
            raise Refusal(f"A call that it gives for row {answer.row + 1:,} cannot be stored.")
    return answers


def check_export(job: Job) -> None:
    merged = [exporting.MERGED_GGUF, exporting.MODELFILE, exporting.OLLAMA_REQUEST]
    weights, *_ = [output(job, name) for name in (merged if job.export.quant else [exporting.ADAPTER_GGUF])]
    with weights.open() as file:
        if file.read(len(GGUF)) != GGUF:
            raise Refusal(f"{weights.name} is not a GGUF file.")


def output(job: Job, name: str) -> StoredFile:
    found = job.files.filter(role=JobFile.Role.OUTPUT, name=name).first()
    if not (found and found.file.is_there):
        raise Refusal(f"{name} is missing.")
    return found.file
