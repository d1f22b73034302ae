"""Hugging Face on loopback, as far as `huggingface_hub` needs it to make a repository and commit files."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_writer"
LARGE = (".safetensors", ".gguf")


class Repositories(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files, self.blobs, self.puts = {}, {}, {}, []
        self.refused_put = None  # which of them fails
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, document = self.route(self.server, self.path.partition("?")[0], body)
        self.send_response(status)
        self.send_header("Content-Length", len(content := json.dumps(document).encode()))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = answer

    def route(self, hub, path, body):
        if path.startswith("/blobs/"):
            hub.puts.append(path)
            if len(hub.puts) == hub.refused_put:
                return 400, {"error": "The line was cut."}
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 403, {"error": f"{self.headers.get('Authorization')} may not write."}
        if path == "/api/validate-yaml":
            return 200, {"errors": [], "warnings": []}
        if path == "/api/repos/create":
            given = json.loads(body)
            known = (name := f"{given['organization']}/{given['name']}") in hub.private
            hub.private.setdefault(name, given.get("private", given.get("visibility") == "private"))
            hub.files.setdefault(name, {})
            return 409 if known else 200, {"url": f"{hub.url}/{name}"}
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            for each in (each for each in objects if each["oid"] not in hub.blobs):
                each["actions"] = {"upload": {"href": f"{hub.url}/blobs/{each['oid']}"}}
            return 200, {"objects": objects}
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/?(\w*)", path).groups()
        if action == "preupload":
            modes = {
                each["path"]: "lfs" if each["path"].endswith(LARGE) else "regular"
                for each in json.loads(body)["files"]
            }
            return 200, {
                "files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]
            }
        if action == "settings":
            given = json.loads(body)
            hub.private[name] = given.get("private", given.get("visibility") == "private")
        for line in map(json.loads, body.splitlines() if action == "commit" else []):
            own, value = hub.files[name], line["value"]
            if line["key"] == "deletedFile":
                del own[value["path"]]
            elif line["key"] != "header":
                own[value["path"]] = (
                    hub.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                )
        siblings = [{"rfilename": each} for each in hub.files[name]]
        commit = {"commitUrl": f"{hub.url}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}
        return 200, {"id": name, "private": hub.private[name], "siblings": siblings} | commit

    def log_message(self, *_):
        pass
