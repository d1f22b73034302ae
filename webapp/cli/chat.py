"""`roundhouse chat`, a client of the hub's OpenAI-compatible API."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nodeagent.protocol.errors import Refusal
from webapp.cli import output
from webapp.cli.output import AsJson, progress_bar, safe
from webapp.cli.session import hub

if TYPE_CHECKING:
    import httpx


def chat(
    project: Annotated[str, typer.Argument(help="PROJECT for what is live, PROJECT:ROUND or PROJECT:bare.")],
    text: Annotated[str, typer.Argument(help="What to say, or - to read it from standard input.")],
    system: Annotated[str | None, typer.Option(help="In place of the round's system prompt.")] = None,
    temperature: Annotated[float, typer.Option(help="0 gives the answer that an exam would.")] = 0,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in the answer.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes a sampled answer repeatable.")] = None,
    as_json: AsJson = False,
) -> None:
    """Ask a project's model one thing, on a machine of yours that is free."""
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages.append({"role": "user", "content": sys.stdin.read() if text == "-" else text})
    request = {"model": project, "messages": messages, "stream": not as_json}
    with asking(request | {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}) as response:
        if as_json:
            output.show(json.loads(response.read()), as_json, "")
        elif print_stream(response.iter_lines()) == "length":
            output.note("The answer was cut off, by --max-tokens or by the end of the student's context.")


@contextmanager
def asking(request: dict[str, Any]) -> Iterator["httpx.Response"]:
    import httpx

    client, timeout = hub(), httpx.Timeout(30, read=None)  # a student may take minutes to fetch
    body, headers = json.dumps(request), {"Content-Type": "application/json"}
    try:
        with client.http.stream(
            "POST", f"{client.url}/v1/chat/completions", content=body, headers=headers, timeout=timeout
        ) as response:
            if not response.is_success:
                raise refusal(response)
            yield response
    except httpx.TransportError as error:
        raise Refusal(f"Cannot reach the hub at {client.url}: {error or type(error).__name__}.") from error


def refusal(response: "httpx.Response") -> Refusal:
    try:
        document = json.loads(response.read())
        return Refusal(document.get("detail") or document["error"]["message"])
    except (ValueError, KeyError, TypeError, AttributeError):
        return Refusal(f"{response.url.host} answered {response.status_code} {response.reason_phrase}.")


def print_stream(lines: Iterator[str]) -> str:
    """Returns why the answer ended. Until it begins, the hub's comments show what it waits for."""
    finish, begun = "", False
    with ExitStack() as waiting:
        update = waiting.enter_context(progress_bar())
        for line in lines:
            if line.startswith(": ") and not begun:
                update(line[2:])
            elif line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    print(end="\n" * begun)
                    raise Refusal(chunk["error"]["message"])
                finish = chunk["choices"][0]["finish_reason"]
                if chunk["choices"][0]["delta"].get("reasoning_content") and not begun:
                    update("Thinking")
                if content := chunk["choices"][0]["delta"].get("content"):
                    waiting.close()
                    begun = True
                    print(safe(content), end="", flush=True)
    print()
    if not finish:
        raise Refusal("The hub broke off before the answer had ended.")
    return finish
