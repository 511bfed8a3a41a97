"""A log file whose content is also kept in memory, so that it can be rewritten after another process truncates it."""

import io
import warnings
from pathlib import Path
from typing import IO


class _WriteThroughBuffer(io.BytesIO):
    """Serves reads from memory, and copies each write to the same offset in the file at ``path``."""

    def __init__(self, path: Path, append: bool) -> None:
        super().__init__(path.read_bytes())
        self.seek(0, io.SEEK_END)
        self.name = str(path)
        self._append = append
        self._disk_file = self._open_disk_file()

    def _open_disk_file(self) -> io.BufferedIOBase:
        return open(self.name, "ab") if self._append else open(self.name, "r+b")

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._disk_file.seek(self.tell())
        self._disk_file.write(data)
        self._disk_file.flush()
        return super().write(data)

    def replace_content(self, content: bytes) -> None:
        self._disk_file.close()  # the path may now refer to another inode
        Path(self.name).write_bytes(content)
        self._disk_file = self._open_disk_file()
        self.seek(0)
        self.truncate()
        super().write(content)

    def close(self) -> None:
        self._disk_file.close()
        super().close()


class MirroredFile(io.TextIOWrapper):
    """Replaces an open text file.

    :param file: a regular file that is open for writing; it is closed
    :param newline: the ``newline`` argument with which ``file`` was opened
    """

    def __init__(self, file: IO[str], newline: str | None) -> None:
        file.close()
        self.path = Path(file.name).resolve()
        self._append = "a" in file.mode
        self._mirror = _WriteThroughBuffer(self.path, self._append)
        super().__init__(self._mirror, encoding=getattr(file, "encoding", None), newline=newline)

    def synchronize(self) -> bytes:
        """Return the file's content, after undoing any change that another writer has made to it.

        A file in append mode may have several writers, so its content on disk is returned unchanged.
        """
        self.flush()
        content = self._mirror.getvalue()
        if not self.path.is_file():
            return content
        disk_content = self.path.read_bytes()
        if self._append:
            return disk_content
        if disk_content != content:
            self.replace_content(content)
            warnings.warn(f"Another process emptied or overwrote {self.path}. All rows were restored.", stacklevel=2)
        return content

    def replace_content(self, content: bytes) -> None:
        """Set the content in memory and on disk. Later writes follow it."""
        self.flush()
        self._mirror.replace_content(content)
        self.seek(0, io.SEEK_END)
