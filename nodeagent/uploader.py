"""The loop that sends an attempt's checkpoints to the hub while the engine goes on training."""

import logging
import threading

from nodeagent import transfers
from nodeagent.client import Client
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.folder import JobFolder
from nodeagent.protocol.messages import CheckpointRef

logger = logging.getLogger(__name__)


class Uploader:
    def __init__(self, folder: JobFolder, client: Client, stored_step: int) -> None:
        self.folder, self.client, self.stored_step = folder, client, stored_step
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._loop, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._ending.set()  # no joining: the thread may be waiting on a dead connection

    def _loop(self) -> None:
        trouble = ""
        while not self._ending.wait(1 if trouble else 0.1):
            try:
                self.send_newest(self._go_on)
                trouble = ""
            except (Refusal, OSError) as error:
                if str(error) != trouble and not self._ending.is_set():
                    logger.warning("A checkpoint is waiting for the hub. %s", error)
                trouble = str(error)

    def _go_on(self, _done: int, _total: int) -> None:
        if self._ending.is_set():
            raise Refusal("The engine has ended.")

    def send_newest(self, on_progress: transfers.OnProgress) -> None:
        """Whatever was saved while the last upload ran is skipped, but for the newest."""
        step = max(self.folder.saved_steps(), default=0)
        if step <= self.stored_step:
            return
        path = self.folder.checkpoint(step)
        try:
            file = path.open("rb")
        except FileNotFoundError:  # the engine has just replaced it
            return
        with file:
            file_id, size, digest = transfers.upload(self.client, file, path.name, on_progress)
        stored = CheckpointRef(id=file_id, name=path.name, size=size, sha256=digest, step=step)
        self.client.call("POST", "node/attempt/checkpoints", json=stored.model_dump())
        self.stored_step = max(self.stored_step, step)
