"""`python -m nodeagent FOLDER`: the node script starts this once the folder is ready."""

import fcntl
import logging
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from nodeagent import link
from nodeagent.agent import Agent, Exit
from nodeagent.client import Client
from nodeagent.lifetime import on_leave_signals, step_out_of_cell
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import cut_line
from nodeagent.protocol.folder import write_atomically
from nodeagent.protocol.messages import Inventory
from nodeagent.terminal import Terminal

DISMISSED_STATUS = 3  # a service manager is told not to restart after this one
logger = logging.getLogger("nodeagent")


class Start(BaseModel):
    """`start.json`, as the node script writes it."""

    url: str
    agent: str
    idle_seconds: float | None
    leaves_at: float | None = None  # its time limit, as a Unix time
    restart: list[str]  # the command that runs the node script again
    pythonpath: str  # as it was before the script added the agent


class ToHub(logging.Handler):
    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent

    def emit(self, record: logging.LogRecord) -> None:
        self.agent.log.append(cut_line(record.getMessage(), 1000))
        self.agent.changed.set()


def main(home: Path) -> int:
    cell_has_gone = step_out_of_cell()
    fcntl.flock(os.open(home / "lock", os.O_RDWR), fcntl.LOCK_EX)  # held until this process ends or updates
    start = Start.model_validate_json((home / "start.json").read_bytes())
    client = Client(start.url, {"Authorization": f"Bearer {(home / 'token').read_text()}"})
    tested = Inventory.model_validate_json((home / "self-test.json").read_bytes())
    agent = Agent(client, home, tested, start.agent, start.idle_seconds)
    if start.leaves_at:
        agent.limit_time(start.leaves_at - time.time())
    terminal = Terminal(sys.stderr, agent.held)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", handlers=[terminal])
    terminal.start()
    logging.raiseExceptions = False  # a closed terminal must not stop the work
    logger.setLevel(logging.INFO)
    logger.addHandler(ToHub(agent))
    on_leave_signals(lambda: setattr(agent, "signalled", True))

    agent.recover()
    threading.Thread(target=link.keep_connected, args=[agent], daemon=True).start()
    announced = False
    while not (reason := agent.tick()):
        if cell_has_gone():
            agent.signalled = True
        if agent.signalled and agent.held() and not announced:
            logger.info("Saving a checkpoint before leaving. This ends with the current step.")
            announced = True
        time.sleep(0.1)

    logger.info("%s", agent.dismissal or reason.value)
    if reason in (Exit.DISMISSED, Exit.TIME_LIMIT):
        for attempt in agent.held():
            attempt.dropped.set()
            attempt.thread.join(2)
        return DISMISSED_STATUS if reason is Exit.DISMISSED else 0
    if reason is Exit.UPDATE:
        update(start, client, home)
    return 0


def update(start: Start, client: Client, home: Path) -> None:
    """Hands over to the hub's present node script, in this same process."""
    with suppress(Refusal):  # the saved script does as well, and waits for the hub
        write_atomically(home / "node.py", client.call("GET", "node/script")["script"].encode())
    logging.shutdown()  # the terminal writes its last lines, which exec would not wait for
    os.execve(start.restart[0], start.restart, os.environ | {"PYTHONPATH": start.pythonpath})


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
