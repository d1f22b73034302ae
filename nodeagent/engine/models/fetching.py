"""Finds a student's files and pins their revision, without torch."""

import hashlib
import json
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import disable_progress_bars
from huggingface_hub.utils import tqdm as hub_tqdm

from nodeagent.engine.job import Ending, Job
from nodeagent.protocol.errors import DISK_FULL, Refusal
from nodeagent.protocol.messages import Result
from nodeagent.protocol.specs import Student

# No pickles and no code. Mistral's repositories hold the same weights a second time as "consolidated".
WANTED = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
UNWANTED = ["*/*", "consolidated*"]


def digest(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in sorted(paths):
        with path.open("rb") as file:
            total.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def locate(job: Job, student: Student, weights: bool = True) -> tuple[Path, str]:
    """Returns the student's folder on this machine, and its revision."""
    job.phase("Fetching the student")
    if not student.is_folder:
        folder = download(job, student, weights)
        require_self_contained(folder)
        return folder, folder.name
    folder = Path(student.id).expanduser()
    if not (folder / "config.json").is_file():
        raise Refusal(f"This machine has no model in {student.id}: a student's folder needs a config.json.")
    require_self_contained(folder)
    revision = digest(path for pattern in WANTED for path in folder.glob(pattern))
    if student.revision not in ("", revision):
        raise Refusal(
            f"The student in {student.id} is another revision ({revision[:12]}) than the one that this job "
            f"is pinned to ({student.revision[:12]}). Put the earlier files back, or start a new round."
        )
    return folder, revision


def require_self_contained(folder: Path) -> None:
    """Its JSON could send transformers to a pickle, or to weights elsewhere on a shared machine."""
    if (folder / "adapter_config.json").exists():
        raise Refusal("A student is a whole model, and this one has an adapter_config.json. Merge it first.")
    try:
        config = json.loads((folder / "config.json").read_bytes())
        indexes = [json.loads(path.read_bytes()) for path in folder.glob("*.safetensors.index.json")]
        shards = [name for index in indexes for name in index["weight_map"].values()]
        strays = [name for name in shards if "/" in name or not name.endswith(".safetensors")]
        redirected = "transformers_weights" in config
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Refusal("The student's config.json, or the index of its weights, cannot be read.") from error
    if strays or redirected:
        raise Refusal("The student names weights other than the safetensors in its own folder.")


def download(job: Job, student: Student, weights: bool = True) -> Path:
    disable_progress_bars()
    try:
        return Path(
            snapshot_download(
                student.id,
                revision=student.revision or None,
                allow_patterns=WANTED,
                ignore_patterns=UNWANTED if weights else [*UNWANTED, "*.safetensors"],
                tqdm_class=download_bar(job),
            )
        )
    except Exception as error:  # which HTTP library's errors come through depends on the version
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        if is_refusal(error) or is_refusal(error.__cause__):
            raise Refusal(
                f"Hugging Face refuses {student.id}. Check the name and the revision; for a gated or "
                "private model, store a token with `roundhouse machines credentials huggingface`, or set "
                "HF_TOKEN on the machine before it joins."
            ) from error
        reason = first_line(error.__cause__ or error)
        detail = f"{student.id} could not be fetched from Hugging Face. Check the machine's network. {reason}"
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
