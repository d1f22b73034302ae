"""What one owner sends to a machine cannot reach beyond its own folder there."""

import io
import json
import tarfile
from unittest import mock

import pytest

from nodeagent.engine.models import fetching
from nodeagent.protocol import adapter
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.specs import Student

INDEX = "model.safetensors.index.json"


def located(folder, files, monkeypatch):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    monkeypatch.setattr(fetching, "download", lambda *_, **__: folder)
    return fetching.locate(mock.Mock(), Student(id="someone/model"))[0]


@pytest.mark.parametrize(
    "files",
    [
        {"adapter_config.json": {"base_model_name_or_path": "/models/private"}},
        {"config.json": {"transformers_weights": "adapter_model.bin"}},
        {"config.json": {}, INDEX: {"weight_map": {"w": "/models/private/model.safetensors"}}},
        {"config.json": {}, INDEX: {"weight_map": {"w": "../other/model.safetensors"}}},
        {"config.json": {}, INDEX: {"weight_map": {"w": "weights.bin"}}},
    ],
)
def test_a_student_cannot_point_at_other_weights(tmp_path, monkeypatch, files):
    with pytest.raises(Refusal):
        located(tmp_path, files, monkeypatch)


def test_a_student_in_shards_is_taken(tmp_path, monkeypatch):
    files = {"config.json": {}, INDEX: {"weight_map": {"w": "model-00001-of-00002.safetensors"}}}
    assert located(tmp_path, files, monkeypatch) == tmp_path


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../escaped", tarfile.REGTYPE),
        ("{outside}/escaped", tarfile.REGTYPE),
        ("..", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_an_archives_members_stay_in_its_folder(tmp_path, name, kind):
    member = tarfile.TarInfo(name.format(outside=tmp_path))
    member.type, member.linkname = kind, str(tmp_path / "escaped")
    with tarfile.open(archive := tmp_path / "adapter.tar.gz", "w:gz") as tar:
        tar.addfile(member, io.BytesIO())
    with pytest.raises(Refusal, match="only plain files"):
        adapter.extract(archive, tmp_path / "folder")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["adapter.tar.gz", "folder"]
