"""A trace's events of files, as the changes by path that a `FileHistory` takes."""

from collections import defaultdict
from pathlib import Path

from bento.judging.crash.recording.files import FileChange
from bento.running.events import Kind, Mapping


class ChangesByPath:
    def __init__(self) -> None:
        self._paths: dict[int, Path] = {}  # of files that had no name at first
        self._unnamed: defaultdict[int, list[FileChange]] = defaultdict(list)

    def of(self, change: FileChange, mapping: Mapping, size: int) -> list[FileChange]:
        if change.kind == Kind.SYNC_ALL:
            return [change._replace(kind=Kind.FILE_SYNC, path=Path("/"))]
        if change.kind == Kind.FILE_ZERO:
            change = change._replace(kind=Kind.FILE_WRITE, content=bytes(size))
        if not mapping.path:
            return self._of_unnamed(change, mapping.file)
        if change.kind == Kind.FILE_EXCHANGE and change.new_path:
            one, other, aside = change.path, change.new_path, change.path.with_name(".exchanged")
            moves = (one, aside), (other, one), (aside, other)
            return [change._replace(kind=Kind.FILE_RENAME, path=a, new_path=b) for a, b in moves]
        if self._paths.get(mapping.file) == change.path:
            if change.kind == Kind.FILE_RENAME and change.new_path:
                self._paths[mapping.file] = change.new_path
            elif change.kind == Kind.FILE_REMOVE:
                del self._paths[mapping.file]
        return [change]

    def _of_unnamed(self, change: FileChange, file: int) -> list[FileChange]:
        """A file from O_TMPFILE appears with all its changes at once, when it is linked."""
        if file in self._paths:
            return [change._replace(path=self._paths[file])]
        if change.kind == Kind.FILE_LINK and change.new_path:
            path = self._paths[file] = change.new_path
            return [c._replace(step=change.step, path=path) for c in self._unnamed.pop(file, [])]
        if change.kind == Kind.FILE_CREATE or file in self._unnamed:
            self._unnamed[file].append(change)
        return []
