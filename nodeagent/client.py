"""Requests to the hub, with the one retry policy. The agent and the command line both use it."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx

from nodeagent.protocol.errors import Refusal

T = TypeVar("T")


class Unreachable(Refusal):
    """The hub did not answer, or cannot take the request just now."""

    status = 503


def backoff(ceiling: float) -> Iterator[float]:
    """Pauses that double, with jitter, so that a hub which comes back is not met by every machine at once."""
    pause = 0.2
    while True:
        yield min(pause, ceiling) * random.uniform(0.5, 1)
        pause = min(2 * pause, ceiling)


@dataclass
class Client:
    url: str
    headers: dict[str, str]
    # Gets the seconds for which a request has been failing, and why. It may raise, to abandon the request.
    keep_trying: Callable[[float, Unreachable], bool] = lambda _seconds, _error: False
    sleep: Callable[[float], object] = time.sleep
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.http = httpx.Client(base_url=f"{self.url.rstrip('/')}/api/v1/", headers=self.headers, timeout=30)

    def call(self, method: str, path: str, **options: Any) -> Any:
        """Only for requests that are safe to repeat."""
        return self.retry(lambda: self.once(method, path, **options))

    def once(self, method: str, path: str, **options: Any) -> Any:
        response = checked(self.http.request(method, path, **options))
        try:
            return response.json() if response.content else None
        except ValueError as error:
            raise Unreachable(f"What answers at {self.url} is not a Roundhouse hub.") from error

    def retry(self, action: Callable[[], T]) -> T:
        pauses, since = backoff(5), None
        while True:
            try:
                return action()
            except httpx.TransportError as error:
                problem = Unreachable(f"Cannot reach the hub at {self.url}: {error or type(error).__name__}.")
            except Unreachable as error:
                problem = error
            since = self.clock() if since is None else since
            if not self.keep_trying(self.clock() - since, problem):
                raise problem
            self.sleep(next(pauses))


def checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    status = response.status_code
    try:
        sentence = str(response.json()["detail"])
    except (ValueError, KeyError, TypeError):
        # Not the hub's own word: a tunnel or proxy answers like this while the hub is away.
        raise Unreachable(
            f"{response.url.host} answered {status} {response.reason_phrase}.", status
        ) from None
    raise (Unreachable if status >= 500 or status == 429 else Refusal)(sentence, status)
