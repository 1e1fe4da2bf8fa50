"""What all engines share: the trace's tables, filled in as the supervisor asks about addresses."""

import errno
import hashlib
import mmap
import os
import signal
import time
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL

from bento.binary.elf import load_image
from bento.running.events import (
    Area,
    Detail,
    Frame,
    Gap,
    Mapping,
    Module,
    Outcome,
    Site,
    Thread,
    TraceWriter,
)
from bento.running.events.layout import CONTENT, Entry, count_stored_words
from bento.running.launch import Ending, ServingError
from bento.running.syscalls import Effect, calls_with, syscalls
from bento.running.tracers import maps
from bento.running.tracers.channel import Handler, MessageKind, supervise, taking_words, words
from bento.running.tracers.files import Files
from bento.running.tracers.maps import Region
from bento.running.tracers.modules import FrameRule, TracedFile
from bento.running.tracers.pools import OpenPools
from bento.running.tracers.run import (
    FailedWithoutAsyncError,
    Run,
    SplitPoolError,
    TooManyStoresError,
)
from bento.support.errors import BentoError
from bento.support.files import identity

MAX_CALLERS = 40  # as in analysis/recorder/events.h
_KERNEL_CODE = ("[vdso]", "[vsyscall]", "[uprobes]")
_SYSTEM_FOLDERS = ("/usr/", "/etc/", "/var/cache/")
_LOSSES = [
    Gap("address", "some addresses could not be traced to a mapping, and count as outside PM"),
    Gap("paths", "there were too many distinct call paths, so later ones have no callers"),
    Gap("space", "a system call of the command failed: No space left on device"),
]
_PTRACE_ADVICE = (
    "in Docker add --cap-add=SYS_PTRACE; under Yama set kernel.yama.ptrace_scope to 0 or 1; "
    "under SELinux turn deny_ptrace off; and run bento outside any debugger or strace. "
    "`bento trace --engine probe` needs no ptrace"
)


class Session(ABC):
    def __init__(self, run: Run, writer: TraceWriter) -> None:
        self.run = run
        self.writer = writer
        self.pools = OpenPools(writer)
        self.files = Files(writer, self.pools, self.usual_path)
        self.outcome: Outcome | None = None
        self.refusal: str | None = None  # why the engine ended the run
        self._withheld: set[str] = set()
        self._stored_words = 0
        self.regions: dict[int, list[Region]] = {}
        self.module_paths = {0: ""}
        self._indexes: dict[Entry, int] = {}
        self._sites = {0: Site(0, 0)}
        self._binaries: dict[str, TracedFile | None] = {}
        self._mappings: dict[object, tuple[int, Mapping]] = {}
        self._is_original: dict[str, bool] = {}  # of each pool, against its private copy
        self._layouts: dict[tuple[Region, ...], int] = {}
        self._ranges: dict[tuple[int, Region], list[int]] = {}
        self._started = time.monotonic()

    @abstractmethod
    def trace(self) -> None:
        """Run the command to its end."""

    def supervise(self, program: Path, descriptors: Sequence[int] = ()) -> None:
        """`descriptors` end the engine's `struct settings`."""
        run = self.run
        with open(os.devnull) as nothing:
            output = run.stdout if run.server and run.stdout not in (None, DEVNULL) else None
            output = nothing if output is None else output
            kept = [os.dup(output if isinstance(output, int) else output.fileno()), *descriptors]
        records_files = run.files or run.detail >= Detail.STORES
        settings = [run.detail, records_files, "all" in run.pm, run.server is not None, run.loads]
        settings += kept
        handlers = {MessageKind.SETTINGS: lambda _: settings, **self.handlers()}
        try:
            ending = supervise(program, run, handlers, kept)
        except ServingError as error:
            raise self._explained(error) from None
        finally:
            os.close(kept[0])
        if self.refusal or self.outcome is None:
            raise BentoError(self.refusal or f"the {run.engine} engine ended unexpectedly")
        # A server that bento stopped has not failed.
        status = (
            0 if self.run.server and self._was_stopped(self.outcome.status) else self.outcome.status
        )
        self.finish(Ending(status, self.outcome.seconds, ending.timed_out))

    def _explained(self, error: ServingError) -> BentoError:
        if self.refusal:
            return BentoError(self.refusal)
        message = str(error)
        if error.role == "server" and self.outcome and not error.timed_out:
            message += f": it {self.outcome}"
        if gap := next((gap for gap in self._withheld_gaps() if gap.kind == "async"), None):
            message += f"; {gap.message}"
            return FailedWithoutAsyncError(message, error.role, timed_out=error.timed_out)
        return ServingError(message, error.role, timed_out=error.timed_out)

    def _withheld_gaps(self) -> Iterator[Gap]:
        names = {*self._withheld, *(self.run.view.withheld() if self.run.view else ())}
        if asynchronous := sorted(names & set(calls_with(Effect.ASYNC).values())):
            yield Gap(
                "async",
                "io_uring and kernel AIO cannot be recorded, so bento answered ENOSYS to "
                + ", ".join(asynchronous),
            )
        if others := sorted(names.difference(asynchronous)):
            message = f"bento answered ENOSYS to {', '.join(others)}, which it cannot record"
            yield Gap("refused", message)

    def _note_withheld(self, number: int) -> None:
        call = syscalls().get(number)
        self._withheld.add(call.name if call else f"system call {number}")

    def _was_stopped(self, status: int) -> bool:
        assert self.run.server is not None
        number = self.run.server.stop_signal
        return status in (-number, 128 + number, -signal.SIGKILL)

    def finish(self, ending: Ending) -> None:
        self.outcome = Outcome(ending.status, ending.seconds)
        if ending.timed_out:
            self.add_gap(Gap("timeout", f"the command was stopped after {self.run.timeout:g} s"))

    def handlers(self) -> dict[MessageKind, Handler]:
        return {
            MessageKind.EVENTS: self._add_events,
            MessageKind.CONTENT: self._keep_content,
            MessageKind.PAYLOAD: self.writer.add_payload,
            MessageKind.WITHHELD: taking_words(self._note_withheld),
            MessageKind.FILE: self.files.describe,
            MessageKind.POOLS: taking_words(self.files.pools_beside),
            MessageKind.THREAD: taking_words(self._add_thread),
            MessageKind.LOSS: lambda body: self.add_gap(_LOSSES[words(body)[0]]),
            MessageKind.FAILURE: taking_words(self._fail),
            MessageKind.END: taking_words(self._end),
            MessageKind.COMMAND: lambda _: self._encode_launch(),
            MessageKind.MAPS: taking_words(self._describe_space),
            MessageKind.PATH: taking_words(self._path_in_process),
        }

    def define_once(self, entry: Entry) -> int:
        if entry not in self._indexes:
            self._indexes[entry] = self.writer.define(entry)
        return self._indexes[entry]

    def add_gap(self, gap: Gap) -> None:
        self.define_once(gap)

    def usual_path(self, path: str) -> str:
        """A file's path as the command knows it."""
        return self.run.view.usual_path(path) if self.run.view else path

    def notice_code(self, region: Region) -> None:  # noqa: B027 - only ptrace can miss code
        """Called for each executable region, whenever the set of them is new."""

    def open_pool(self, index: int, region: Region) -> bool:
        """Whether the first contents of the pool's file have been read."""
        return False

    def binary(self, path: str) -> TracedFile | None:
        """A swapped build goes by its own path, which outlasts the view."""
        path, view = self.usual_path(path), self.run.view
        if path not in self._binaries:
            name = view.builds.get(path, path) if view else path
            try:
                image = load_image(
                    (view and path not in view.builds and view.current(path)) or name
                )
                module = Module(name, hashlib.sha256(image.data).hexdigest())
                index = self.writer.define(module)
                self._binaries[path], self.module_paths[index] = TracedFile(image, index), name
            except BentoError:
                self._binaries[path] = None
        return self._binaries[path]

    def loaded_at(self, region: Region, regions: list[Region]) -> tuple[TracedFile, int] | None:
        """The file whose code a region holds, and its load bias."""
        binary = self.binary(region.path) if region.is_file else None
        bias = maps.load_bias(binary.image, region, regions) if binary else None
        return None if binary is None or bias is None else (binary, bias)

    def region_at(self, pid: int, address: int) -> Region | None:
        regions = self.regions.get(pid, [])
        index = bisect_right(regions, address, key=lambda region: region.start)
        return regions[index - 1] if index and address < regions[index - 1].end else None

    def pool_paths(self) -> set[str]:
        return {mapping.path for _, mapping in self._mappings.values() if mapping.pm}

    def conclude(self) -> None:
        for gap in (*self._withheld_gaps(), *self.pools.check_replay()):
            self.add_gap(gap)
        pools, folder = self.pool_paths(), os.path.abspath(self.run.cwd or ".")
        for glob in self.run.pm:
            if not any(glob == "all" or maps.matches(path, [glob], folder) for path in pools):
                self.add_gap(Gap("pm", f"no mapped file matched --pm {glob}"))
        assert self.outcome is not None
        self.writer.define(self.outcome)

    def _encode_launch(self) -> Sequence[int]:
        program, arguments, environment = self.run.resolve()
        strings = [program, *arguments, *(f"{name}={text}" for name, text in environment.items())]
        text = os.fsencode("\0".join(strings))
        self._started = time.monotonic()
        padded = text + bytes(8 - len(text) % 8)
        return [self.run.aslr, len(arguments), len(environment), *words(padded)]

    def _add_events(self, events: bytes) -> None:
        self.writer.add_encoded(events)
        if (limit := self.run.most_stored_words) is None:
            return
        self._stored_words += count_stored_words(events)
        if self._stored_words > limit:
            raise TooManyStoresError(f"the run stores more than {limit:,} words: use a shorter one")

    def _keep_content(self, body: bytes) -> None:
        mapping, offset = CONTENT.unpack_from(body)
        self.writer.add_content(mapping, offset, body[CONTENT.size :])

    def _add_thread(self, pid: int, tid: int) -> None:
        self.writer.define(Thread(pid, tid))

    def _fail(self, failure: int, number: int) -> None:
        cause = os.strerror(number).lower()
        if failure == 0:
            cause = "its interpreter is missing" if number == errno.ENOENT else cause
            if number == errno.ENOEXEC and self.run.engine == "probe":
                cause = "it is set-user-ID, unreadable, or no x86-64 program or script"
            raise BentoError(f"cannot run {self.run.command[0]}: {cause}")
        if failure == 1:
            raise BentoError(f"ptrace is forbidden here ({cause}): {_PTRACE_ADVICE}")
        limits = {errno.ENOMEM: "; raise ulimit -v", errno.EFBIG: "; raise ulimit -f"}
        raise BentoError(f"the {self.run.engine} engine failed: {cause}{limits.get(number, '')}")

    def _end(self, wait_status: int, was_stopped: int) -> None:
        status = -signal.SIGKILL if was_stopped else os.waitstatus_to_exitcode(wait_status)
        self.outcome = Outcome(int(status), time.monotonic() - self._started)

    def _describe_space(self, pid: int, tid: int) -> list[int]:
        """The number of the code layout, then a `struct range` for each region."""
        regions = maps.read_regions(tid) or maps.read_regions(pid)
        if not regions:
            return []
        self.regions[pid] = regions
        code = tuple(region for region in regions if region.is_code)
        if code not in self._layouts:
            self._layouts[code] = len(self._layouts)
            for region in code:
                if region.path not in _KERNEL_CODE:
                    self.notice_code(region)
        answer = [self._layouts[code]]
        for region in regions:
            # Shared memory may have become PM since, through a writable view.
            if region.shared or (pid, region) not in self._ranges:
                self._ranges[pid, region] = self._describe_range(pid, region)
            answer += self._ranges[pid, region]
        return answer

    def describe_area(self, pid: int, region: Region) -> tuple[int, Mapping]:
        region = region._replace(path=self.usual_path(region.path))
        index, mapping = self._mapping_of(pid, region)
        view, (start, end) = self.run.view, region[:2]
        path = view.builds.get(region.path, region.path) if view else region.path
        self.define_once(Area(pid, start, end, path, region.offset, index))
        return index, mapping

    def _describe_range(self, pid: int, region: Region) -> list[int]:
        index, mapping = self.describe_area(pid, region)
        start, end, protection = region[:3]
        origin = start - region.offset if mapping.shared else 0
        is_read = mapping.pm and mapping.shared and self.open_pool(index, region)
        traits = mapping.pm, mapping.shared, region.is_file, is_read
        return [start, end, index, origin, protection, *traits]

    def _mapping_of(self, pid: int, region: Region) -> tuple[int, Mapping]:
        name = region.path or "[anonymous]"
        has_number = (self.run.detail or self.run.files) and region.shared and region.is_file
        file = self.files.number(region.identity) if has_number else 0
        # A removed file's inode may be used again. Only the events of files show that happen.
        key = (file or (region.identity, name)) if region.shared else (pid, name)
        known = self._mappings.get(key)
        if known and known[1].pm:
            return known
        is_pm = self._is_pm(region)
        if is_pm and self.run.loads and self.run.view:
            is_original = region.identity == identity(name)
            if self._is_original.setdefault(name, is_original) != is_original:
                raise SplitPoolError(name)
        if known is None or is_pm:
            mapping = Mapping(name, is_pm, region.shared, file)
            known = self._mappings[key] = self.writer.define(mapping), mapping
        return known

    def _is_pm(self, region: Region) -> bool:
        # Another process may write what this one only reads, unless it is the system's.
        is_read = self.run.loads and not region.path.startswith(_SYSTEM_FOLDERS)
        if not region.protection & (mmap.PROT_WRITE | (mmap.PROT_READ if is_read else 0)):
            return False
        if "all" in self.run.pm:
            return region.path != "[stack]"
        if not (region.shared and region.is_file):
            return False
        folder = os.path.abspath(self.run.cwd or ".")
        if not self.run.pm:
            return not maps.JVM_COUNTERS.search(region.path)
        return maps.matches(region.path, self.run.pm, folder)

    def _path_in_process(self, pid: int, tid: int, callee: int, pc: int) -> Sequence[int]:
        region = self.region_at(pid, pc)
        if region is None or not region.is_code:
            self._describe_space(pid, tid)
        return self.extend_path(pid, callee, pc)

    def extend_path(self, pid: int, callee: int, pc: int) -> Sequence[int]:
        """The site that adds `pc` to the callee's call path, and how to find the next caller."""
        region = self.region_at(pid, pc)
        loaded = self.loaded_at(region, self.regions[pid]) if region else None
        if loaded is None and callee:
            return callee, *FrameRule()
        frames, rule = [Frame(0, pc)], FrameRule()
        if loaded:
            frames, rule = loaded[0].frames_at(pc - loaded[1], bool(callee))
        known = self._sites[callee]
        site = (
            replace(known, callers=(*known.callers, *frames))
            if callee
            else Site(*frames[0], tuple(frames[1:]))
        )
        index = self.define_once(site)
        self._sites[index] = site
        return index, *(rule if len(site.callers) < MAX_CALLERS else FrameRule())
