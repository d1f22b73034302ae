"""Finds a student's files, pins their revision, and loads the model."""

import hashlib
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import disable_progress_bars
from huggingface_hub.utils import tqdm as hub_tqdm
from safetensors import SafetensorError

from nodeagent.engine import devices, memory
from nodeagent.engine.job import DISK_FULL, Ending, Job
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import Loaded
from nodeagent.protocol.messages import Result
from nodeagent.protocol.specs import Student

# No pickles and no code. Mistral's repositories hold the same weights a second time as "consolidated".
WANTED = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
UNWANTED = ["*/*", "consolidated*"]
# Of a row's length. SmolLM2-135M's end token is 0.014 from a twin; after instruction tuning, 0.14.
TWIN_DISTANCE = 0.05


def digest(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in sorted(paths):
        with path.open("rb") as file:
            total.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def locate(job: Job, student: Student) -> tuple[Path, str]:
    """Returns the student's folder on this machine, and its revision."""
    job.phase("Fetching the student")
    if not student.is_folder:
        folder = download(job, student)
        return folder, folder.name
    folder = Path(student.id).expanduser()
    if not (folder / "config.json").is_file():
        raise Refusal(f"This machine has no model in {student.id}: a student's folder needs a config.json.")
    revision = digest(path for pattern in WANTED for path in folder.glob(pattern))
    if student.revision not in ("", revision):
        raise Refusal(
            f"The student in {student.id} is another revision ({revision[:12]}) than the one that this job "
            f"is pinned to ({student.revision[:12]}). Put the earlier files back, or start a new round."
        )
    return folder, revision


def download(job: Job, student: Student) -> Path:
    disable_progress_bars()
    try:
        return Path(
            snapshot_download(
                student.id,
                revision=student.revision or None,
                allow_patterns=WANTED,
                ignore_patterns=UNWANTED,
                tqdm_class=download_bar(job),
            )
        )
    except Exception as error:  # which HTTP library's errors come through depends on the version
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        if is_refusal(error) or is_refusal(error.__cause__):
            raise Refusal(
                f"The model hub refuses {student.id}. Check the name and the revision; for a gated or "
                "private model, set HF_TOKEN on the machine before it joins."
            ) from error
        reason = first_line(error.__cause__ or error)
        detail = (
            f"{student.id} could not be fetched from the model hub. Check the machine's network. {reason}"
        )
        raise Ending(Result(outcome="crashed", cause="download", detail=detail)) from error


def is_refusal(error: BaseException | None) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in (401, 403, 404)
    return isinstance(error, HFValidationError)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def download_bar(job: Job) -> type:
    """huggingface_hub feeds two bars with the same bytes, as received and as written. Either may lead."""
    lock, furthest = threading.Lock(), 0

    class Bar(hub_tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.counts_bytes, self.fetched = kwargs.get("unit") == "B", 0
            super().__init__(*args, **kwargs | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            with lock:
                self.fetched += int(n or 0)
                if self.counts_bytes and self.fetched > furthest:
                    furthest = self.fetched
                    job.phase("Fetching the student", furthest, max(int(self.total or 0), furthest), "bytes")

    return Bar


def load(job: Job, folder: Path, revision: str, device: torch.device) -> Any:
    job.phase("Loading the student")
    transformers.logging.disable_progress_bar()
    dtype = devices.weights_dtype(device)
    try:
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, SafetensorError) as error:
        if memory.ran_out(error):
            raise MemoryError from error
        raise Refusal(
            "The student cannot be loaded. It must be a causal language model that transformers knows, "
            f"with safetensors weights. {first_line(error)}"
        ) from error
    if missing := sorted(loading["missing_keys"]):
        raise Refusal(f"The student's files lack {len(missing)} of its weights, such as {missing[0]}.")
    count = model.num_parameters()
    text = f"Loaded revision {revision[:12]}: {count:,} parameters, {str(dtype)[6:]} on {device}."
    job.emit(Loaded(revision=revision, parameters=count, text=text))
    return model


def context_length(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**30


@torch.no_grad()
def cannot_say(model: Any, token: int) -> bool:
    """Tokens that pretraining never saw end up with the same row in the head. LoRA leaves the head as it
    is, so no adapter can make one of them likelier than its twins."""
    head = model.get_output_embeddings().weight
    row = head[token].float()
    distances = torch.cat([(part.float() - row).norm(dim=1) for part in head.split(4096)])
    return int((distances <= TWIN_DISTANCE * row.norm()).sum()) > 1
