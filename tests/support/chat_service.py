"""A service on loopback that speaks OpenAI's chat API, and misbehaves as it is told to."""

import json
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

KEY = "sk-never-to-be-shown-0123456789"
USAGE = {"prompt_tokens": 100, "completion_tokens": 10}


@dataclass
class Response:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    drips: bool = False  # it sends a byte now and then, and never ends


def completion(content, finish="stop", usage=USAGE, **message):
    choice = {
        "index": 0,
        "finish_reason": finish,
        "message": {"role": "assistant", "content": content, **message},
    }
    return Response(
        {"id": f"chatcmpl-{uuid4().hex}", "object": "chat.completion", "choices": [choice], "usage": usage}
    )


def stream(*deltas, finish="stop", end=b"data: [DONE]\n\n"):
    choices = [
        *({"index": 0, "delta": each} for each in deltas),
        {"index": 0, "delta": {}, "finish_reason": finish},
    ]
    chunks = (
        {"id": "s1", "object": "chat.completion.chunk", "model": "large", "choices": [c]} for c in choices
    )
    events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()
    return Response(b": thinking\n\n" + events + end, headers={"Content-Type": "text/event-stream"})


def error(status, message="No.", headers=None, **more):
    return Response({"error": {"message": message, **more}}, status, headers or {})


def colour(prompt):
    return prompt.rpartition(" ")[2]


class ChatService(ThreadingHTTPServer):
    """`answer(prompt)` gives a text or a `Response`. Beyond `at_once` calls, it answers 429."""

    request_queue_size = 256

    def __init__(self, answer=colour, seconds=0, at_once=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.seconds, self.at_once = answer, seconds, at_once
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.address}/v1"
        self.lock, self.closed = threading.Lock(), threading.Event()
        self.requests, self.headers, self.asked = [], [], Counter()
        self.open = self.most_open = self.turned_away = 0
        self.local = threading.local()  # has the `request` that is being answered
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def respond(self, request, headers):
        prompt, self.local.request = request["messages"][-1]["content"], request
        with self.lock:
            if self.open == self.at_once:
                self.turned_away += 1
                return error(429, "Too many at once.", {"Retry-After": "1"}, code="rate_limit_exceeded")
            self.open += 1
            self.most_open = max(self.most_open, self.open)
            self.requests.append(request), self.headers.append(headers), self.asked.update([prompt])
        try:
            time.sleep(self.seconds)
            said = self.answer(prompt)
            return said if isinstance(said, Response) else completion(said)
        finally:
            with self.lock:
                self.open -= 1

    def handle_error(self, *_):
        """A caller that hangs up is no news."""

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        known = self.path == "/v1/chat/completions"
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.respond(request, headers) if known else error(404, "No such route.")
        body = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        self.send_response(response.status)
        length = 10**6 if response.drips else len(body)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": length,
            **response.headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(OSError):
            while response.drips and not self.server.closed.wait(0.02):
                self.wfile.write(b" ")
            self.wfile.write(body)

    def log_message(self, *_):
        pass
