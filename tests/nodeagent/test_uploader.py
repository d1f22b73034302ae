from types import SimpleNamespace

from nodeagent import transfers
from nodeagent.protocol.folder import JobFolder
from nodeagent.uploader import Uploader


def test_a_slow_uplink_finishes_its_file_and_then_skips_to_the_newest(tmp_path, monkeypatch):
    folder, sent, announced = JobFolder(tmp_path), [], []
    folder.create()
    folder.checkpoint(1).write_text("one")

    def slow_upload(_client, file, _name, _on_progress):
        if not sent:  # training goes on meanwhile, and deletes what is being sent
            folder.checkpoint(1).unlink()
            folder.checkpoint(2).write_text("two")
            folder.checkpoint(3).write_text("three")
        sent.append(file.read())
        return len(sent), len(sent[-1]), "0" * 64

    monkeypatch.setattr(transfers, "upload", slow_upload)
    uploader = Uploader(folder, SimpleNamespace(call=lambda *_, json: announced.append(json["step"])), 0)
    for _ in range(3):
        uploader.send_newest(lambda *_: None)
    assert (sent, announced) == ([b"one", b"three"], [1, 3])
