"""The ptrace engine: breakpoints and write protection on the unmodified program."""

import os
from array import array
from collections.abc import Sequence
from functools import partial

from bento.binary.flow.instructions import signed
from bento.running.events import Gap, TraceWriter
from bento.running.tracers import pools
from bento.running.tracers.cache import CacheEntry, Prepared
from bento.running.tracers.channel import Handler, MessageKind, taking_words
from bento.running.tracers.instructions import LONGEST_INSTRUCTION, Trait, describe
from bento.running.tracers.maps import Region, read_memory
from bento.running.tracers.modules import TracedFile
from bento.running.tracers.run import Run
from bento.running.tracers.session import Session
from bento.running.tracers.stretches import stretch_exits
from bento.support.files import identity, shipped


def _find_sites(binary: TracedFile) -> Prepared:
    addresses = array("q", (signed(instruction.address) for instruction in binary.traced))
    return Prepared(addresses.tobytes(), binary.gaps())


class PtraceSession(Session):
    def __init__(self, run: Run, writer: TraceWriter) -> None:
        super().__init__(run, writer)
        self._last_mapped = ""

    def trace(self) -> None:
        self.supervise(shipped("analysis/bento-observer"))

    def handlers(self) -> dict[MessageKind, Handler]:
        return {
            **super().handlers(),
            MessageKind.BREAKPOINTS: taking_words(self._breakpoints),
            MessageKind.INSTRUCTION: taking_words(self._instruction),
            MessageKind.MAPPED: taking_words(self._note_mapped),
        }

    def _note_mapped(self, tid: int, descriptor: int) -> None:
        self._last_mapped = f"/proc/{tid}/fd/{descriptor}"

    def open_pool(self, index: int, region: Region) -> bool:
        if self.run.detail and region.is_file and index not in self.pools:
            # The program's own descriptor reaches the file even if it has no name.
            is_mapped_one = (identity(self._last_mapped) or (0, 0))[1] == region.identity[1]
            descriptor = pools.open_regular(self._last_mapped if is_mapped_one else region.path)
            if descriptor is not None:
                self.pools.adopt(index, descriptor)
        return index in self.pools

    def notice_code(self, region: Region) -> None:
        if not region.is_file or self.binary(region.path) is None:
            where = f" from {region.path}" if region.is_file else ""
            self.add_gap(Gap("generated", f"code generated at run time{where} was not traced"))

    def _breakpoints(self, pid: int, tid: int, start: int, end: int) -> list[int]:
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
