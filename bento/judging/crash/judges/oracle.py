"""Asking the judges about crash states: on all cores, and never twice about one image."""

import tempfile
import threading
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path

from bento.judging.crash.judges.checker import Checker, Checking
from bento.judging.crash.judges.machine import is_room_scarce, require_no_lack_of_room
from bento.judging.crash.judges.observer import Observer
from bento.judging.crash.judges.rejection import Rejection
from bento.judging.crash.judges.restarts import Restarts
from bento.judging.crash.recording.run import Recording, State
from bento.judging.crash.storage.images import ImageFolder, ImageView
from bento.judging.crash.workload import Promise
from bento.running.launch import View
from bento.support.errors import BentoError
from bento.support.progress import Progress
from bento.support.scratch import require_room

_PROGRESS_SECONDS = 0.1
_LARGEST_PORTION = 6
# Once a failure has not come again, the others must come again this often.
_REPEATS, _WARY_REPEATS = 1, 6


class _Bench:
    """The files on which one thread's judges work."""

    def __init__(self, recording: Recording, scratch: Path) -> None:
        self._recording, self._scratch = recording, Path(tempfile.mkdtemp(dir=scratch))
        self.cleanup = ExitStack()
        self._checking: Checking | None = None

    @cached_property
    def restart_view(self) -> ImageView:
        return self.cleanup.enter_context(closing(ImageView(self._recording, self._scratch)))

    def checking(self, checker: Checker, state: State) -> Checking:
        shown = self.for_checker(state)
        if self._checking is None:
            self._checking = self.cleanup.enter_context(closing(checker.start(*shown)))
        return self._checking

    def for_checker(self, state: State) -> tuple[Path, Path, View]:
        """The image, the output, and a view in which only their folder is changed in place."""
        self._folder.show(state, self._checker_view.take_writes())
        self._checker_view.clear()
        return self._folder.image, self._folder.output, self._checker_view

    @cached_property
    def _folder(self) -> ImageFolder:
        folder = ImageFolder(self._recording, self._scratch / "checker" / "image")
        return self.cleanup.enter_context(closing(folder))

    @cached_property
    def _checker_view(self) -> View:
        view = self.cleanup.enter_context(View(self._scratch, [self._folder.folder.parent]))
        view.logs_writes = self._recording.has_huge_file
        return view


class Oracle:
    def __init__(
        self,
        recording: Recording,
        checker: Checker | None,
        scratch: Path,
        jobs: int = 1,
        restarts: Restarts | None = None,
        cancel: threading.Event | None = None,
        observer: Observer | None = None,
    ) -> None:
        """Once `cancel` is set, running judges are stopped, and raise CancelledError."""
        self.recording, self.checker, self.restarts = recording, checker, restarts
        self.observer = observer
        self.promise: Promise = "durable"
        self.cancel = cancel or threading.Event()
        self.unrepeatable = 0  # failures that did not come again
        self.is_frozen = False  # it runs nothing more, and accepts the images that it has not met
        self._verdicts: dict[Hashable, Rejection | None] = {}
        self._confirmed: set[Hashable] = set()
        self._jobs, self._scratch = jobs, scratch
        self._benches = [_Bench(recording, scratch) for _ in range(jobs)]

    def close(self) -> None:
        for bench in self._benches:
            bench.cleanup.close()

    def rejection(self, state: State) -> Rejection | None:
        return self._judge(state, self._benches[0])

    def has_judged(self, state: State) -> bool:
        return self.recording.fingerprint(state) in self._verdicts

    def confirms(self, state: State, *, in_full: bool = True) -> bool:
        """Whether a rejected image fails again when it runs alone, while a clean one still passes.

        If not, it counts as accepted from now on. Only `in_full` gives a hang its whole time-out.
        """
        fingerprint, bench = self.recording.fingerprint(state), self._benches[0]
        if not (rejection := self.rejection(state)):
            return False
        if self.is_frozen or fingerprint in self._confirmed:
            return True
        if rejection.timed_out:
            repeats = int(in_full and rejection.is_tentative)  # the first has hung twice already
        else:
            repeats = _WARY_REPEATS if self.unrepeatable else _REPEATS
        for _ in range(repeats):
            if (again := self._ask(state, bench, in_full)) is None:
                self.unrepeatable += not rejection.timed_out
                self._verdicts[fingerprint] = None
                self._forget_tentative()
                return False
            self._verdicts[fingerprint] = again if rejection.timed_out else rejection
        if in_full:
            self._require_sound_machine(state, rejection)
            self._confirmed.add(fingerprint)
        return True

    def require_clean_image_accepted(self) -> None:
        for _ in range(2):
            self._require_sound_observer()
        if rejection := self._ask(State(self.recording.steps), self._benches[0], in_full=True):
            said = f": {rejection.message.splitlines()[-1]}" if rejection.message else ""
            raise BentoError(
                f"the {rejection.subject} rejects the clean final image: it "
                f"{rejection.reason}{said}"
            )

    def first_wrong_answer(self, state: State) -> tuple[int, str, str] | None:
        position, view = self.recording.position(state.step), self._benches[0].restart_view
        if self.is_frozen or not (self.restarts and position):
            return None
        return self.restarts.first_wrong_answer(position, lambda: view.show(state))

    def first_rejected(
        self, states: Sequence[State], progress: Progress | None = None
    ) -> int | None:
        """The lowest index of a state that is rejected, however the threads are timed."""
        queue, lock, stop = self._portions(states), threading.Lock(), threading.Event()
        rejected: list[int] = []
        taken = 0

        def share() -> Iterator[int]:
            nonlocal taken
            while True:
                with lock:
                    portion = next(queue, ())
                    taken += len(portion)
                if not portion:
                    return
                yield from portion

        def work(bench: _Bench) -> None:
            try:
                for index in share():
                    if stop.is_set() or index > min(rejected, default=index):
                        return
                    if self._judge(states[index], bench):
                        rejected.append(index)
                        return
            except BaseException:
                stop.set()
                raise

        with ThreadPoolExecutor(self._jobs) as threads:
            try:
                workers = [threads.submit(work, bench) for bench in self._benches[: len(states)]]
                while wait(workers, _PROGRESS_SECONDS).not_done:
                    if progress:
                        progress(taken, len(states))
            except BaseException:
                stop.set()
                self.cancel.set()
                raise
        for worker in workers:
            worker.result()
        return min(rejected, default=None)

    def _portions(self, states: Sequence[State]) -> Iterator[list[int]]:
        """Neighbours that need one reference go to one thread, or each thread would run it."""

        def reference(index: int) -> int:
            position = self.restarts and self.recording.position(states[index].step)
            return position.rest if position else index

        for _, indexes in groupby(range(len(states)), reference):
            while portion := list(islice(indexes, _LARGEST_PORTION)):
                yield portion

    def _judge(self, state: State, bench: _Bench) -> Rejection | None:
        if self.recording.is_excused(state.step):
            return None
        fingerprint = self.recording.fingerprint(state)
        if fingerprint not in self._verdicts and not self.is_frozen:
            self._verdicts[fingerprint] = self._ask(state, bench, in_full=False)
        return self._verdicts.get(fingerprint)

    def _ask(self, state: State, bench: _Bench, in_full: bool) -> Rejection | None:
        if self.cancel.is_set():
            raise CancelledError
        checker, restarts, rejection = self.checker, self.restarts, None
        if checker and self.recording.has_named_pools(state):
            rejection = checker.patience.judge(
                lambda seconds: bench.checking(checker, state).check(seconds, self.cancel),
                in_full,
            )
        if (observer := self.observer) and not rejection:
            has_exited = self.recording.has_exited(state.step)
            rejection = observer.patience.judge(
                lambda seconds: observer.check(bench.restart_view.show(state), has_exited, seconds),
                in_full,
            )
        if restarts and (position := self.recording.position(state.step)) and not rejection:
            restarts.prepare(position)
            rejection = restarts.patience.judge(
                lambda seconds: restarts.check(
                    position, lambda: bench.restart_view.show(state), seconds
                ),
                in_full,
            )
        if rejection:
            require_room(self._scratch)
        return rejection

    def _forget_tentative(self) -> None:
        self._verdicts = {
            fingerprint: verdict
            for fingerprint, verdict in self._verdicts.items()
            if not (verdict and verdict.is_tentative)
        }

    def _require_sound_observer(self) -> None:
        if self.observer:
            end = State(self.recording.steps)
            self.observer.require_sound(lambda: self._benches[0].restart_view.show(end))

    def _require_sound_machine(self, state: State, rejection: Rejection) -> None:
        bench, position = self._benches[0], self.recording.position(state.step)
        is_scarce = is_room_scarce(self._scratch, self.recording.size)
        if self.checker and rejection.subject == "checker":
            self.require_clean_image_accepted()
            if is_scarce and not rejection.timed_out:
                launch = self.checker.launch(*bench.for_checker(state))
                require_no_lack_of_room(launch, self._scratch)
        elif rejection.subject == "observer":
            self._require_sound_observer()
        elif self.restarts and position:
            self.restarts.require_sound_references(position)
            # If even a crash between two lines fails, the recorded run may be the odd one.
            between = State(self.recording.exchange.request_steps[position.done] + 1)
            if self.rejection(between):
                self.restarts.require_like_clean_run(self.recording.printed)
            if is_scarce and not rejection.timed_out:
                self.restarts.require_no_lack_of_room(position, bench.restart_view.show(state))
