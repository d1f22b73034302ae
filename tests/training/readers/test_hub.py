import gzip
import hashlib
import io
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from nodeagent.protocol.errors import Refusal
from training.readers import Limits
from training.readers.hub import CONVERTED, fetch, parse_source

COMMIT = "c" * 40


class FakeHub(BaseHTTPRequestHandler):
    """Serves one branch of the dataset `acme/qa`."""

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.tokens.add(self.headers["Authorization"])
        name = path.removeprefix(f"/datasets/acme/qa/resolve/{COMMIT}/")
        if path == "/api/datasets/acme/qa" + (f"/revision/{CONVERTED}" if hub.converted else ""):
            files = [{"rfilename": name, "size": len(content)} for name, content in hub.files.items()]
            self.answer(200, json.dumps({"id": "acme/qa", "sha": COMMIT, "siblings": files}).encode())
        elif name in hub.files and not hub.gated:
            hub.downloaded.add(name)
            self.answer(200, hub.files[name])
        elif name in hub.files:
            self.answer(403, error="GatedRepo")
        else:
            self.answer(404, error="RevisionNotFound" if "acme/qa" in path else "RepoNotFound")

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def only_to(fake, connect=socket.create_connection):
    def guarded(address, *args, **kwargs):
        if tuple(address) != fake:
            pytest.fail(f"huggingface_hub would have gone to {address}, not to the fake")
        return connect(address, *args, **kwargs)

    return guarded


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHub) as server:
        server.files, server.converted, server.gated = {}, True, False
        server.tokens, server.downloaded = set(), set()
        # The library reads HF_ENDPOINT and its kin once, on import.
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(socket, "create_connection", only_to(server.server_address))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "the-operators-token")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def prompts(read, tmp_path):
    def prompts(split="train", dataset="acme/qa", limits=None, **options):
        path, name = fetch(dataset, split, tmp_path / "fetched", limits or Limits(), **options)
        assert list(path.parent.iterdir()) == [path]
        return [prompt for prompt, _ in read(path.read_bytes(), name).pairs]

    return prompts


def shard(prompt):
    pq.write_table(pa.table({"q": [prompt], "a": ["yes"]}), file := io.BytesIO())
    return file.getvalue()


def test_every_shard_of_the_split_is_fetched_in_order_without_the_operators_token(hub, prompts):
    names = ["default/train/0001.parquet", "default/test/0000.parquet", "default/train/0000.parquet"]
    hub.files = {name: shard(name) for name in names}
    assert prompts() == [names[2], names[0]]
    assert names[1] not in hub.downloaded
    assert hub.tokens == {None}


@pytest.mark.parametrize(("ending", "pack"), [("jsonl", bytes), ("jsonl.gz", gzip.compress)])
def test_a_dataset_with_no_parquet_copy_is_read_from_its_own_files(hub, prompts, ending, pack):
    hub.converted = False
    stems = ["data/train-00000-of-00002", "data/train-00001-of-00002", "qa_test"]
    hub.files = {f"{stem}.{ending}": pack(json.dumps({"q": stem, "a": "yes"}).encode()) for stem in stems}
    hub.files["README.md"] = b"# QA"
    assert prompts() == stems[:2]
    assert prompts("test") == stems[2:]


def test_a_subset_must_be_chosen_where_there_are_several(hub, prompts):
    hub.files = {f"{language}/train/0000.parquet": shard(language) for language in ("en", "fr")}
    with pytest.raises(Refusal, match='"en", "fr"'):
        prompts()
    assert prompts(config="fr") == prompts("fr/train") == ["fr"]


@pytest.mark.parametrize(
    ("options", "sentence"),
    [
        ({"split": "dev"}, 'no split "dev", only "train"'),
        ({"split": "all"}, "too large"),
        ({"dataset": "acme/nope"}, "no public dataset acme/nope"),
        ({"dataset": "a/b/c"}, "not a dataset id"),
        ({"limits": Limits(dataset_bytes=100)}, "limit of 100 bytes"),
    ],
)
def test_what_cannot_be_fetched_is_refused_before_any_download(hub, prompts, options, sentence):
    hub.files = {"default/train/0000.parquet": shard("a"), "default/partial-all/0000.parquet": shard("b")}
    with pytest.raises(Refusal, match=sentence):
        prompts(**options)
    assert not hub.downloaded


def test_a_gated_dataset_says_so(hub, prompts):
    hub.files, hub.gated = {"default/train/0000.parquet": shard("a")}, True
    with pytest.raises(Refusal, match="gated"):
        prompts()


def test_a_dropped_connection_is_a_refusal(hub, prompts, monkeypatch):
    monkeypatch.setattr(FakeHub, "do_GET", lambda _: None)
    with pytest.raises(Refusal, match="Check the connection"):
        prompts()


def test_the_command_lines_form():
    assert parse_source("hf:acme/qa") == ("acme/qa", "train")
    assert parse_source("hf:acme/qa:fr/test") == ("acme/qa", "fr/test")
    assert parse_source("rows.csv") is None
    with pytest.raises(Refusal, match="OWNER/NAME"):
        parse_source("hf:qa")
