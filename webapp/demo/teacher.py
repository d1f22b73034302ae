"""A stand-in for a large model, so that the demo needs no key. It looks each answer up in the sample."""

import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

MODEL = "stand-in-that-looks-answers-up"


def start(answers: dict[str, str]) -> str:
    """Returns its base URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = {"role": "assistant", "content": answers.get(asked["messages"][-1]["content"], "other")}
            head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": MODEL}
            streams = bool(asked.get("stream"))
            choice = {"index": 0, "finish_reason": "stop", "delta" if streams else "message": message}
            text = json.dumps(head | {"object": f"chat.completion{'.chunk' * streams}", "choices": [choice]})
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
            self.end_headers()
            self.wfile.write((f"data: {text}\n\ndata: [DONE]\n\n" if streams else text).encode())

        def log_message(self, *_: Any) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"
