"""Asking the judges about crash states: on all cores, and never twice about one image."""

import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path

from bento.judging.crash.judges.checker import Checker, Rejection
from bento.judging.crash.judges.restarts import Restarts
from bento.judging.crash.recording.run import Recording
from bento.judging.crash.storage.images import ImageFolder, ImageView
from bento.judging.crash.storage.timeline import State

Progress = Callable[[int, int], None]

_PROGRESS_SECONDS = 0.1


class _Bench:
    """The files on which one thread's judges work."""

    def __init__(self, recording: Recording, scratch: Path) -> None:
        self._recording, self._scratch = recording, Path(tempfile.mkdtemp(dir=scratch))

    @cached_property
    def folder(self) -> ImageFolder:
        return ImageFolder(self._recording, self._scratch / "image")

    @cached_property
    def view(self) -> ImageView:
        return ImageView(self._recording, self._scratch)

    def close(self) -> None:
        for name in {"folder", "view"} & vars(self).keys():
            getattr(self, name).close()


class Oracle:
    def __init__(
        self,
        recording: Recording,
        checker: Checker | None,
        scratch: Path,
        jobs: int = 1,
        restarts: Restarts | None = None,
    ) -> None:
        self.recording, self.checker, self.restarts = recording, checker, restarts
        self._verdicts: dict[Hashable, Rejection | None] = {}
        self._jobs = jobs
        self._benches = [_Bench(recording, scratch) for _ in range(jobs)]
        self._interrupted = threading.Event()

    def close(self) -> None:
        for bench in self._benches:
            bench.close()

    def rejection(self, state: State) -> Rejection | None:
        return self._judge(state, self._benches[0])

    def first_rejected(
        self, states: Sequence[State], progress: Progress | None = None
    ) -> int | None:
        """The lowest index of a state that is rejected, however the threads are timed."""
        return min(self._rejected(states, progress, is_one_enough=True), default=None)

    def all_rejected(self, states: Sequence[State]) -> list[int]:
        return sorted(self._rejected(states, None, is_one_enough=False))

    def _rejected(
        self, states: Sequence[State], progress: Progress | None, is_one_enough: bool
    ) -> list[int]:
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

        def work(bench: _Bench) -> None:
            try:
                for index, state in share():
                    if self._judge(state, bench):
                        rejected.append(index)
                        if is_one_enough:
                            return
            finally:
                stop.set()

        with ThreadPoolExecutor(self._jobs) as threads:
            try:
                workers = [threads.submit(work, bench) for bench in self._benches[: len(states)]]
                while wait(workers, _PROGRESS_SECONDS).not_done:
                    if progress:
                        progress(taken, len(states))
            except BaseException:
                stop.set()
                self._interrupted.set()
                raise
        for worker in workers:
            worker.result()
        return rejected

    def _judge(self, state: State, bench: _Bench) -> Rejection | None:
        fingerprint = self.recording.fingerprint(state)
        if fingerprint not in self._verdicts:
            rejection, position = None, self.recording.position(state.step)
            if self.checker:
                bench.folder.show(state)
                rejection = self.checker.check(
                    bench.folder.image, bench.folder.output, self._interrupted
                )
            if self.restarts and position and not rejection:
                rejection = self.restarts.check(position, lambda: bench.view.show(state))
            self._verdicts[fingerprint] = rejection
        return self._verdicts[fingerprint]
