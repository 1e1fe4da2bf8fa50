"""The ptrace engine: breakpoints and write protection on the unmodified program."""

import os
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from bento.binary.elf import abi
from bento.binary.flow.instructions import signed
from bento.running.events import Event, Flag, Gap, Kind, TraceWriter
from bento.running.tracers import pools
from bento.running.tracers.cache import CacheEntry, Prepared
from bento.running.tracers.channel import Handler, MessageKind, taking_words, words
from bento.running.tracers.instructions import LONGEST_INSTRUCTION, Trait, describe
from bento.running.tracers.maps import Region, read_memory
from bento.running.tracers.modules import TracedFile
from bento.running.tracers.run import Run
from bento.running.tracers.session import Session
from bento.running.tracers.stretches import stretch_exits
from bento.running.tracers.syscalls import Number, Syscall
from bento.support.files import identity, shipped

_LONGEST_STORE = 1 << 16
_POSITIONED = (Number.PWRITE, Number.PWRITEV, Number.PWRITEV2)
_MS_SYNC = 4


def _find_sites(binary: TracedFile) -> Prepared:
    addresses = array("q", (signed(instruction.address) for instruction in binary.traced))
    return Prepared(addresses.tobytes(), binary.gaps())


class PtraceSession(Session):
    def __init__(self, run: Run, writer: TraceWriter) -> None:
        super().__init__(run, writer)
        self._last_mapped = ""
        self._output: tuple[int, int] | None = None
        self._input: tuple[int, int] | None = None
        self._output_bytes = self._input_bytes = 0

    def trace(self) -> None:
        settings = [self.run.detail, "all" in self.run.pm]
        self.supervise(shipped("analysis/bento-observer"), settings)

    def handlers(self) -> dict[MessageKind, Handler]:
        return {
            **super().handlers(),
            MessageKind.BREAKPOINTS: taking_words(self._breakpoints),
            MessageKind.INSTRUCTION: taking_words(self._instruction),
            MessageKind.AFTER_SYSCALL: lambda body: self._after(Syscall.parse(words(body))),
        }

    def open_pool(self, index: int, region: Region) -> int:
        if self.run.detail and region.is_file and index not in self.pools.descriptors:
            # The program's own descriptor reaches the file even if it has no name.
            is_mapped_one = (identity(self._last_mapped) or (0, 0))[1] == region.identity[1]
            descriptor = pools.open_regular(self._last_mapped if is_mapped_one else region.path)
            if descriptor is not None:
                self.pools.adopt(index, descriptor)
        return self.pools.descriptors.get(index, 0)

    def notice_code(self, region: Region) -> None:
        if not region.is_file or self.binary(region.path) is None:
            where = f" from {region.path}" if region.is_file else ""
            self.add_gap(Gap("generated", f"code generated at run time{where} was not traced"))

    def _breakpoints(self, pid: int, tid: int, start: int, end: int) -> list[int]:
        self._output = self._output or identity(f"/proc/{tid}/fd/1")
        self._input = self._input or identity(f"/proc/{tid}/fd/0")
        regions, answer = self.regions.get(pid, []), list[int]()
        for region in regions:
            if not region.is_code or region.end <= start or end <= region.start:
                continue
            loaded = None if region.shared else self.loaded_at(region, regions)
            if loaded is None:
                if region.is_file:
                    self.add_gap(Gap("generated", f"code mapped from {region.path} was not traced"))
                continue
            binary, bias = loaded
            for address, trait in self._marks(binary, tid).items():
                if max(start, region.start) <= address + bias < min(end, region.end):
                    data = read_memory(tid, address + bias, LONGEST_INSTRUCTION)
                    found = describe(data, address + bias)
                    # It differs if planted already, or if e9patch's loader has yet to map it.
                    if found.length and data[: found.length] == binary.image.read(
                        address, found.length
                    ):
                        answer += found.having(trait)
        return answer

    def _marks(self, binary: TracedFile, tid: int) -> dict[int, int]:
        image = binary.image
        found = CacheEntry(image, "ptrace").obtain(lambda: _find_sites(binary))
        for gap in found.gaps:
            self.add_gap(gap)
        marks = dict.fromkeys(array("q", found.content), 0)
        for path, address in self.run.calls:
            if identity(path) == identity(image.path):
                marks[address] = Trait.STARTS_CALL
        is_program = self.binary(os.path.realpath(f"/proc/{tid}/exe")) is binary
        if is_program and self.run.detail and "all" in self.run.pm:
            marks[image.header.entry] = Trait.STARTS_PROGRAM
        return marks

    def _instruction(self, pid: int, tid: int, address: int) -> Sequence[int]:
        """The description, then the exits of the stretch that starts there."""
        found = describe(read_memory(tid, address, LONGEST_INSTRUCTION), address)
        region = self.region_at(pid, address)
        if region and not region.path:
            return found.having(Trait.MAY_CHANGE)
        if not region or not region.is_file or region.shared or found.traits & ~Trait.WRITES:
            return found
        exits = stretch_exits(address, range(region.start, region.end), partial(read_memory, tid))
        return [*found, *exits]

    def _after(self, call: Syscall) -> None:
        if call.number == Number.MMAP:
            self._last_mapped = call.descriptor_path(4)
            return
        with suppress(FileNotFoundError, ProcessLookupError):
            for event in self._effects(call):
                self.writer.add(event._replace(thread=call.thread, site=call.site))

    def _effects(self, call: Syscall) -> Iterator[Event]:
        if call.number == Number.MSYNC:
            yield from self._msync(call)
            return
        file = identity(call.descriptor_path())
        mapping = self.pools.mapping_of(file)
        pool = self.pools.descriptors.get(mapping)
        if call.number in (Number.READ, Number.READV):
            if file == self._input:
                self._input_bytes += call.result
                yield Event(Kind.INPUT, offset=self._input_bytes, size=call.result)
        elif call.number in (Number.FSYNC, Number.FDATASYNC):
            yield from _synced(mapping, 0, 0 if pool is None else os.fstat(pool).st_size)
        elif pool is not None:
            position, flags = call.position_and_flags()
            is_positioned = call.number in _POSITIONED and call.arguments[3] < 1 << 63
            start = call.arguments[3] if is_positioned else position - call.result
            for offset in range(start, start + call.result, _LONGEST_STORE):
                data = os.pread(pool, min(_LONGEST_STORE, start + call.result - offset), offset)
                yield Event(Kind.STORE, 0, 0, mapping, offset, flags=Flag.KERNEL, data=data)
            if flags & os.O_DSYNC:
                yield from _synced(mapping, start, start + call.result)
        elif file == self._output and call.arguments[0] != 2 and call.result:
            self._output_bytes += call.result
            yield Event(Kind.OUTPUT, offset=self._output_bytes, size=call.result)

    def _msync(self, call: Syscall) -> Iterator[Event]:
        start, size, flags = call.arguments[:3]
        end = abi.round_up(start + size, abi.PAGE)
        for region in self.regions.get(call.pid, []) if flags & _MS_SYNC else ():
            if region.shared and (mapping := self.pm_mapping(region)):
                low, high = max(start, region.start), min(end, region.end)
                origin = region.start - region.offset
                yield from _synced(mapping, low - origin, high - origin)


def _synced(mapping: int, start: int, end: int) -> Sequence[Event]:
    return pools.synced(Event(Kind.MSYNC, mapping=mapping), start, end)
