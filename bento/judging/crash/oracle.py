"""Asking the checker about crash states: on all cores, and never twice about one image."""

import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from bento.judging.crash.checker import Checker, Rejection
from bento.judging.crash.images import ImageFolder
from bento.judging.crash.recording import Recording
from bento.judging.crash.timeline import State

Progress = Callable[[int, int], None]

_PROGRESS_SECONDS = 0.1


class Oracle:
    def __init__(
        self, recording: Recording, checker: Checker, scratch: Path, jobs: int = 1
    ) -> None:
        self.recording, self.checker = recording, checker
        self._verdicts: dict[Hashable, Rejection | None] = {}
        self._scratch = Path(tempfile.mkdtemp(dir=scratch))
        self._jobs = jobs
        self._folders: list[ImageFolder] = []
        self._interrupted = threading.Event()

    def close(self) -> None:
        for folder in self._folders:
            folder.close()

    def rejection(self, state: State) -> Rejection | None:
        return self._judge(state, self._first_folders(1)[0])

    def first_rejected(
        self, states: Sequence[State], progress: Progress | None = None
    ) -> int | None:
        """The lowest index of a state that the checker rejects, however the threads are timed."""
        queue, lock, stop = enumerate(states), threading.Lock(), threading.Event()
        rejected: list[int] = []
        taken = 0

        def share() -> Iterator[tuple[int, State]]:
            nonlocal taken
            while not stop.is_set():
                with lock:
                    item = next(queue, None)
                    taken += item is not None
                if item is None:
                    return
                yield item

        def work(folder: ImageFolder) -> None:
            try:
                for index, state in share():
                    if self._judge(state, folder):
                        rejected.append(index)
                        return
            finally:
                stop.set()

        with ThreadPoolExecutor(self._jobs) as threads:
            try:
                folders = self._first_folders(min(self._jobs, len(states)))
                workers = [threads.submit(work, folder) for folder in folders]
                while wait(workers, _PROGRESS_SECONDS).not_done:
                    if progress:
                        progress(taken, len(states))
            except BaseException:
                stop.set()
                self._interrupted.set()
                raise
        for worker in workers:
            worker.result()
        return min(rejected, default=None)

    def _first_folders(self, count: int) -> list[ImageFolder]:
        while len(self._folders) < count:
            folder = self._scratch / str(len(self._folders))
            self._folders.append(ImageFolder(self.recording, folder))
        return self._folders[:count]

    def _judge(self, state: State, folder: ImageFolder) -> Rejection | None:
        fingerprint = self.recording.fingerprint(*state)
        if fingerprint not in self._verdicts:
            folder.show(state)
            self._verdicts[fingerprint] = self.checker.check(
                folder.image, folder.output, self._interrupted
            )
        return self._verdicts[fingerprint]
