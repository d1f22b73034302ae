"""The storage backend of the embedded hub."""

from pathlib import Path

from django.core.files import File
from django.core.files.storage import FileSystemStorage

from nodeagent.protocol.folder import sync


class DurableStorage(FileSystemStorage):
    """A machine deletes its copy once the hub says that it has a file, so `save` waits for the disk."""

    def _save(self, name: str, content: File) -> str:
        try:
            name = super()._save(name, content)  # type: ignore[misc]
        except BaseException:
            self.delete(name)
            raise
        path = Path(self.path(name))
        sync(path)
        sync(path.parent)
        return name
