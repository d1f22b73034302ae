import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from nodeagent.protocol.errors import Refusal
from training import students

COMMIT = "a" * 40
MODELS = {
    "/api/models/acme/small": {"siblings": [{"rfilename": "model.safetensors"}]},
    "/api/models/acme/pickled": {"siblings": [{"rfilename": "pytorch_model.bin"}]},
}


class ModelHub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        model = MODELS.get(path)
        self.send_response(200 if model else 404)
        if not model:
            self.send_header("X-Error-Code", "RevisionNotFound" if "/revision/" in path else "RepoNotFound")
        self.end_headers()
        sizes = {"parameters": {"BF16": 1000}, "total": 1000}
        self.wfile.write(
            json.dumps({"id": "acme/x", "sha": COMMIT, "safetensors": sizes} | (model or {})).encode()
        )

    def log_message(self, *_):
        pass


def point_at(monkeypatch, port):
    api = huggingface_hub.HfApi(endpoint=f"http://127.0.0.1:{port}", token=False)
    monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)


@pytest.fixture
def model_hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), ModelHub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_at(monkeypatch, server.server_port)
        yield
        server.shutdown()


@pytest.mark.parametrize("name", ["acme/small", " https://huggingface.co/acme/small/ "])
def test_a_student_is_pinned_to_a_commit(model_hub, name):
    assert students.pin(name) == students.Pinned("acme/small", COMMIT, 1000)


@pytest.mark.parametrize(
    ("name", "revision", "words"),
    [
        ("acme/smal", "", "no public model named acme/smal"),
        ("acme/small/../x", "", "no public model"),
        ("acme/small", "v9", "no revision v9"),
        ("acme/pickled", "", "no safetensors"),
    ],
)
def test_a_mistake_is_caught_at_once(model_hub, name, revision, words):
    with pytest.raises(Refusal, match=words):
        students.pin(name, revision)


def test_out_of_the_model_hubs_reach_the_machine_does_the_pinning(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_at(monkeypatch, closed.getsockname()[1])
        assert students.pin("acme/small") == students.Pinned("acme/small")


def test_the_default_student_fits_a_t4_and_a_larger_one_does_not():
    def gpu_mib(parameters, method="lora"):
        return students.needs("acme/x", parameters, 2048, method, rank=16).gpu_mib

    assert gpu_mib(2_030_000_000) < 15_000 < gpu_mib(8e9)
    assert gpu_mib(8e9, "qlora") < 15_000 < gpu_mib(2_030_000_000, "full")
