"""The loop that keeps a WebSocket to the hub: heartbeats and events go out, orders come in, and a chat
passes both ways."""

import logging
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from pydantic import ValidationError
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

from nodeagent.client import backoff
from nodeagent.protocol.messages import FROM_HUB, SOCKET_PATH, Ack, Ask, Events, Orders

if TYPE_CHECKING:
    from nodeagent.agent import Agent

logger = logging.getLogger(__name__)
POLL_SECONDS = 0.05
SILENT_BEATS = 6  # the hub answers every heartbeat; a connection that was cut often just goes quiet


def keep_connected(agent: "Agent") -> None:
    url = agent.client.url.replace("http", "ws", 1).rstrip("/") + SOCKET_PATH
    pauses, complained = backoff(agent.heartbeat_seconds), False
    while True:
        try:
            with connect(
                url, additional_headers=agent.client.headers, ping_interval=None, close_timeout=1
            ) as socket:
                logger.info("Connected to %s.", agent.client.url)
                pauses, complained = backoff(agent.heartbeat_seconds), False
                Link(agent, socket).run()
        except (OSError, EOFError, WebSocketException) as error:
            if not complained:
                logger.warning("No connection to the hub (%s). Work goes on while it is retried.", error)
            complained = True
            agent.forget_askers()
        time.sleep(min(next(pauses), agent.heartbeat_seconds))


class Link:
    def __init__(self, agent: "Agent", socket: ClientConnection) -> None:
        self.agent, self.socket = agent, socket
        self.unanswered = 0
        self.beat_at = -float("inf")
        self.in_flight: set[int] = set()  # attempts with a batch that awaits its acknowledgement

    def send_if_open(self, text: str) -> None:
        with suppress(OSError, WebSocketException):
            self.socket.send(text)

    def run(self) -> None:
        self.agent.send = self.send_if_open
        while True:
            self._beat()
            self._send_events()
            try:
                text = self.socket.recv(POLL_SECONDS)
            except TimeoutError:
                continue
            self._receive(text)

    def _beat(self) -> None:
        due = time.monotonic() - self.beat_at >= self.agent.heartbeat_seconds
        if due or self.agent.changed.is_set():
            self.unanswered += due
            if self.unanswered > SILENT_BEATS:
                raise TimeoutError("it has gone silent")
            self.beat_at = time.monotonic()
            self.socket.send(self.agent.heartbeat().model_dump_json())

    def _send_events(self) -> None:
        for attempt in self.agent.held():
            if attempt.number not in self.in_flight:
                first, events = attempt.spool.batch()
                if events:
                    self.in_flight.add(attempt.number)
                    self.socket.send(
                        Events(attempt=attempt.number, first=first, events=events).model_dump_json()
                    )

    def _receive(self, text: str | bytes) -> None:
        self.unanswered = 0
        try:
            message = FROM_HUB.validate_json(text)
        except ValidationError:  # from a newer hub; this agent is replaced once it is idle
            return
        if isinstance(message, Orders):
            self.agent.obey(message)
        elif isinstance(message, Ack):
            self.in_flight.discard(message.attempt)
            self.agent.acknowledge(message)
        elif isinstance(message, Ask):
            self.agent.pass_on(message)
        else:
            self.agent.dismissal = message.reason
