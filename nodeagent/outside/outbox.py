"""A folder with all that one run of a script has to tell the hub. It holds no secret, and outlasts the
script, so that what could not be delivered at the time can be delivered later."""

import fcntl
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from pydantic import BaseModel

from nodeagent.protocol.events import BaseEvent
from nodeagent.protocol.folder import write_atomically
from nodeagent.protocol.messages import Result
from nodeagent.protocol.outside import Script

T = TypeVar("T", bound=BaseModel)
FOLDER = "_roundhouse"  # in the script's `output_dir`; Trainer's `push_to_hub` leaves out what starts with _


class Sources(BaseModel):
    """Each is a file, `dataset:ID` or `hf:OWNER/NAME[:SPLIT]`. A relative path is within the outbox."""

    data: list[str] = []
    exam: str = ""


NAMES: dict[type, str] = {Script: "script.json", Sources: "sources.json", Result: "result.json"}


@dataclass(frozen=True)
class Outbox:
    root: Path

    @classmethod
    def all_in(cls, output_dir: Path) -> list["Outbox"]:
        """Oldest first."""
        return [cls(path.parent) for path in sorted((output_dir / FOLDER).glob(f"*/{NAMES[Script]}"))]

    @property
    def output_dir(self) -> Path:
        return self.root.parent.parent

    @property
    def events(self) -> Path:
        return self.root / "events.jsonl"

    @property
    def weights(self) -> Path:
        return self.root / "weights"

    def claim(self) -> IO[bytes]:
        """Makes the folder. It is in use until the file is closed, or the process ends in any way."""
        self.root.mkdir(parents=True)
        file = (self.root / "lock").open("wb")
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def is_abandoned(self) -> bool:
        with suppress(OSError), (self.root / "lock").open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def emit(self, event: BaseEvent) -> None:
        # Once delivered, the folder is gone; and on a full disk the chart is the least of the losses.
        with suppress(OSError), self.events.open("a", encoding="utf-8") as file:
            file.write(event.model_dump_json() + "\n")

    def put(self, content: BaseModel) -> None:
        write_atomically(self.root / NAMES[type(content)], content.model_dump_json().encode())

    def get(self, kind: type[T]) -> T | None:
        path = self.root / NAMES[kind]
        return kind.model_validate_json(path.read_bytes()) if path.exists() else None


def say(text: str) -> None:
    with suppress(OSError, ValueError):
        print(f"Roundhouse: {text}", file=sys.stderr, flush=True)
