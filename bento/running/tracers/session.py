"""What all engines share: the trace's tables, filled in as the supervisor asks about addresses."""

import errno
import hashlib
import mmap
import os
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bento.binary.elf import Image, load_image
from bento.running.events import (
    Area,
    Frame,
    Gap,
    Mapping,
    Module,
    Outcome,
    Site,
    Thread,
    TraceWriter,
)
from bento.running.events.layout import CONTENT, Entry
from bento.running.tracers import maps
from bento.running.tracers.channel import Handler, Request, supervise, taking_words, words
from bento.running.tracers.frames import FrameRule
from bento.running.tracers.maps import Region
from bento.running.tracers.modules import Binary
from bento.running.tracers.run import Launch, Run
from bento.support.errors import BentoError

MAX_CALLERS = 12
_KERNEL_CODE = ("[vdso]", "[vsyscall]", "[uprobes]")
_LOSSES = [
    Gap("address", "some addresses could not be traced to a mapping, and count as outside PM"),
    Gap("threads", "more than 1,024 threads were flushing at once, and the others were missed"),
    Gap("paths", "there were too many distinct call paths, so later ones have no callers"),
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
        self.launch: Launch = run.launch()
        self.outcome: Outcome | None = None
        self.regions: dict[int, list[Region]] = {}
        self._indexes: dict[Entry, int] = {}
        self._sites = {0: Site(0, 0)}
        self._unpushed: dict[int, list[int]] = {}  # each site's next callers, if inlined
        self._binaries: dict[str, Binary | None] = {}
        self._mappings: dict[object, tuple[int, Mapping]] = {}
        self._layouts: dict[tuple[Region, ...], int] = {}
        self._ranges: dict[tuple[int, Region], list[int]] = {}
        self._started = time.monotonic()

    @abstractmethod
    def trace(self) -> None:
        """Run the command to its end."""

    def supervise(self, program: Path, settings: Sequence[int]) -> None:
        supervise(program, self.run, {Request.SETTINGS: lambda _: settings, **self.handlers()})
        if self.outcome is None:
            raise BentoError(f"the {self.run.engine} engine ended unexpectedly")

    def handlers(self) -> dict[Request, Handler]:
        return {
            Request.EVENTS: self.writer.add_encoded,
            Request.CONTENT: self._keep_content,
            Request.THREAD: taking_words(self._add_thread),
            Request.LOSS: lambda body: self.add_gap(_LOSSES[words(body)[0]]),
            Request.FAILURE: taking_words(self._fail),
            Request.END: taking_words(self._end),
            Request.COMMAND: lambda _: self._encode_launch(),
            Request.MAPS: taking_words(self._describe_space),
            Request.PATH: taking_words(self._extend_path),
        }

    def define_once(self, entry: Entry) -> int:
        if entry not in self._indexes:
            self._indexes[entry] = self.writer.define(entry)
        return self._indexes[entry]

    def add_gap(self, gap: Gap) -> None:
        self.define_once(gap)

    def original_of(self, path: str) -> str:
        """The user's file that a mapped file stands for."""
        return path

    def notice_code(self, region: Region) -> None:
        """Called for each executable region, whenever the set of them is new."""
        if not region.is_file or self.binary(region.path) is None:
            where = f" from {region.path}" if region.is_file else ""
            self.add_gap(Gap("generated", f"code generated at run time{where} was not traced"))

    def open_pool(self, index: int, region: Region) -> int:
        """A descriptor for the supervisor to write to the pool's file through, or zero."""
        return 0

    def binary(self, path: str) -> Binary | None:
        if path not in self._binaries:
            try:
                self.add_binary(load_image(path))
            except BentoError:
                self._binaries[path] = None
        return self._binaries[path]

    def add_binary(self, image: Image) -> Binary:
        path = os.path.realpath(image.path)
        if (known := self._binaries.get(path)) is None:
            index = self.writer.define(Module(path, hashlib.sha256(image.data).hexdigest()))
            known = self._binaries[path] = Binary(image, index)
        return known

    def loaded_at(self, region: Region, regions: list[Region]) -> tuple[Binary, int] | None:
        """The file whose code a region holds, and its load bias."""
        binary = self.binary(self.original_of(region.path)) if region.is_file else None
        bias = maps.load_bias(binary.image, region, regions) if binary else None
        return None if binary is None or bias is None else (binary, bias)

    def region_at(self, pid: int, address: int) -> Region | None:
        return next((r for r in self.regions.get(pid, ()) if r.start <= address < r.end), None)

    def pool_paths(self) -> set[str]:
        return {mapping.path for _, mapping in self._mappings.values() if mapping.pm}

    def conclude(self) -> None:
        if self.run.pm and not self.pool_paths():
            self.add_gap(Gap("pm", f"no mapped file matched --pm {' '.join(self.run.pm)}"))
        assert self.outcome is not None
        self.writer.define(self.outcome)

    def _encode_launch(self) -> Sequence[int]:
        program, arguments, environment = self.launch
        strings = [program, *arguments, *(f"{name}={text}" for name, text in environment.items())]
        text = os.fsencode("\0".join(strings))
        self._started = time.monotonic()
        padded = text + bytes(8 - len(text) % 8)
        return [self.run.aslr, len(arguments), len(environment), *words(padded)]

    def _keep_content(self, body: bytes) -> None:
        mapping, offset = CONTENT.unpack_from(body)
        self.writer.add_content(mapping, offset, body[CONTENT.size :])

    def _add_thread(self, pid: int, tid: int) -> None:
        self.writer.define(Thread(pid, tid))

    def _fail(self, failure: int, number: int) -> None:
        cause = os.strerror(number).lower()
        if failure == 0:
            cause = "its interpreter is missing" if number == errno.ENOENT else cause
            raise BentoError(f"cannot run {self.run.command[0]}: {cause}")
        if failure == 1:
            raise BentoError(f"ptrace is forbidden here ({cause}): {_PTRACE_ADVICE}")
        raise BentoError(f"the {self.run.engine} engine failed: {cause}")

    def _end(self, wait_status: int, was_stopped: int) -> None:
        status = -signal.SIGKILL if was_stopped else os.waitstatus_to_exitcode(wait_status)
        self.outcome = Outcome(int(status), time.monotonic() - self._started)
        if was_stopped and self.run.timeout and self.outcome.seconds >= self.run.timeout / 2:
            self.add_gap(Gap("timeout", f"the command was stopped after {self.run.timeout:g} s"))
        elif was_stopped:
            self.add_gap(Gap("interrupted", "the command was stopped before it had finished"))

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

    def _describe_range(self, pid: int, region: Region) -> list[int]:
        index, mapping = self._mapping_of(pid, region)
        start, end, protection = region[:3]
        self.define_once(Area(pid, start, end, self.original_of(region.path), region.offset, index))
        origin = start - region.offset if mapping.shared else 0
        pool = self.open_pool(index, region) if mapping.pm and mapping.shared else 0
        return [start, end, index, origin, protection, mapping.pm, mapping.shared, pool]

    def pool_key(self, region: Region) -> object:
        """The path is part of it, since a deleted file's inode may be used again."""
        return region.identity, region.path

    def pm_mapping(self, shared: Region) -> int:
        """Zero if the region is not PM."""
        index, mapping = self._mappings.get(self.pool_key(shared), (0, None))
        return index if mapping and mapping.pm else 0

    def _mapping_of(self, pid: int, region: Region) -> tuple[int, Mapping]:
        name = self.original_of(region.path) or "[anonymous]"
        key = self.pool_key(region) if region.shared else (pid, name)
        known = self._mappings.get(key)
        if known and known[1].pm:
            return known
        is_pm = self._is_pm(region)
        if known is None or is_pm:
            mapping = Mapping(name, is_pm, region.shared)
            known = self._mappings[key] = self.writer.define(mapping), mapping
        return known

    def _is_pm(self, region: Region) -> bool:
        if not region.protection & mmap.PROT_WRITE:
            return False
        if "all" in self.run.pm:
            return region.path != "[stack]"
        if not (region.shared and region.is_file):
            return False
        folder = os.path.abspath(self.run.cwd or ".")
        return not self.run.pm or maps.matches(region.path, self.run.pm, folder)

    def _extend_path(self, pid: int, tid: int, callee: int, pc: int) -> list[int]:
        """The site that adds `pc` to the callee's call path, and how to find the next caller."""
        region = self.region_at(pid, pc)
        if region is None or not region.is_code:
            self._describe_space(pid, tid)
            region = self.region_at(pid, pc)
        loaded = self.loaded_at(region, self.regions[pid]) if region else None
        if loaded is None and callee:
            return [callee, *FrameRule(), 0]
        frame, rule, unpushed = Frame(0, pc), FrameRule(), self._unpushed.get(callee, [])
        binary, bias = loaded or (None, 0)
        if binary:
            frame = Frame(binary.index, (pc - bias) % (1 << 64))
            if callee:
                # A return address may be the first byte of another function.
                rule, unpushed = binary.frame_rule(pc - bias - 1), unpushed[1:]
            else:
                rule, unpushed = binary.innermost_frame(pc - bias)
        known = self._sites[callee]
        site = replace(known, callers=(*known.callers, frame)) if callee else Site(*frame)
        index = self.define_once(site)
        self._sites[index], self._unpushed[index] = site, unpushed
        if len(site.callers) >= MAX_CALLERS:
            rule = FrameRule()
        return [index, *rule, unpushed[0] + bias if unpushed else 0]
