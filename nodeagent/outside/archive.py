"""Packs a folder of weights in the hub's format."""

import tarfile
from gzip import GzipFile
from pathlib import Path

from nodeagent.protocol import adapter
from nodeagent.protocol.outside import Script

README = """\
# Weights for {student}

An owner's own script trained these, outside the hub, for {step} steps. They belong to revision {revision}.
"""


def pack(folder: Path, target: Path, script: Script, step: int) -> None:
    """The same weights give the same bytes, so an upload that was cut goes on where it was."""
    student = script.student
    readme = README.format(student=student.id, step=step, revision=student.revision or "main")
    (folder / "README.md").write_text(readme, encoding="utf-8")
    if script.system:
        (folder / "system.txt").write_text(script.system, encoding="utf-8")
    configs = (adapter.CONFIG, adapter.MODEL_CONFIG)  # the first member says what the archive holds
    with (
        target.open("wb") as file,
        GzipFile("", "wb", compresslevel=0, fileobj=file, mtime=0) as gzip,
        tarfile.open(fileobj=gzip, mode="w") as tar,
    ):
        for path in sorted(folder.iterdir(), key=lambda path: (path.name not in configs, path.name)):
            member = tarfile.TarInfo(path.name)
            member.size = path.stat().st_size
            with path.open("rb") as content:
                tar.addfile(member, content)
