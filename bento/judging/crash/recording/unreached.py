"""The flushes, and calls to persisting functions, in the user's own code that a run never made."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from bento.binary.elf import demangle, resolve_libraries
from bento.binary.flow import Flow, Function, Instruction, Program
from bento.judging.crash.recording.code import callee_name, calls_in
from bento.judging.crash.recording.run import Recording
from bento.judging.findings import libraries
from bento.judging.findings.binaries import Binary, stores_off_the_stack
from bento.judging.findings.places import Place

# Each of these leaves an event whenever it has work to do. Adding a range to a transaction, for
# one, leaves none if the range is there already.
_PERSISTING = re.compile(
    r"msync|pmem(?:obj)?_(?:x?persist|x?flush|drain|msync|deep_\w+|mem(?:cpy|move|set)\w*)"
    r"|pmemobj_(?:tx_(?:commit|process)|[xz]?(?:re)?alloc|free|publish|strdup|list_\w+)"
    r"|pmemblk_(?:write|set_\w+)|pmemlog_(?:appendv?|rewind)"
)
_SYSTEM_FOLDERS = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")
_LARGEST_HELPER = 1024
_THROUGH_SLOT = re.compile(rb"\xff(?=[\x15\x25](.{4}))", re.DOTALL)  # a call or a jump
_STUB_PREFIX = 5  # endbr64 and bnd


@dataclass(frozen=True)
class Unreached:
    function: str  # that holds the code
    file: str | None
    line: int | None
    kind: str  # the flush, or the function that is called
    module: str
    address: int

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def unreached(recording: Recording) -> list[Unreached]:
    trace, code = recording.trace, recording.code
    reached: dict[int, set[int]] = {}
    for site in range(1, len(trace.sites)):
        for module, address in code.frames(site):
            reached.setdefault(module, set()).add(address)
    persisting = np.unique(np.append(np.unique(recording.writes.site), recording.barriers.site))
    own = {
        frame.module
        for site in persisting.tolist()
        for frame in code.frames(site)
        if not libraries.is_library_file(trace.modules[frame.module].path)
    }
    programs = {module: program for module in sorted(own) if (program := code.program(module))}
    found: list[Unreached] = []
    for module, program in programs.items():
        path = trace.modules[module].path
        found += _Survey(program, reached[module]).unreached(recording.aliases.get(path, path))
    seen = {trace.modules[module].path for module in programs} | set(recording.aliases.values())
    for program in programs.values():
        for image in filter(None, resolve_libraries(program.image).values()):
            path = str(image.path.resolve())
            is_foreign = path.startswith(_SYSTEM_FOLDERS) or libraries.is_library_file(path)
            if not is_foreign and path not in seen:
                seen.add(path)
                addresses = reached.get(recording.module_of(image.path), set())
                found += _Survey(Program(image), addresses).unreached(path)
    return found


class _Survey:
    """Of one binary. `reached` has the instructions of a trace's sites, and a byte of each call."""

    def __init__(self, program: Program, reached: set[int]) -> None:
        self._program, self._reached = program, reached
        self._sites: dict[int, tuple[Function, Instruction, str]] = {
            site.address: (site.home, site.instruction, site.kind.value)
            for site in program.sites
            if site.kind.is_flush
        }
        self._add_imported_calls()
        self._add_helper_calls()

    def unreached(self, module: str) -> Iterator[Unreached]:
        missed = [at for at, site in self._sites.items() if not self._was_reached(*site[:2])]
        if not missed:
            return
        binary, record = Binary(self._program.image, self._sites), self._program.layout.record
        places = {at: Place(module, at, *binary.describe(at)) for at in self._sites}

        def source(address: int) -> object:
            """Equal for the copies that a compiler, or `patch`, made of one site."""
            place = places[address]
            origin = record.origin_of(address) if record else address
            return (place.symbol, place.frames) if place.own_frame.line else origin

        told = set(map(source, self._sites.keys() - missed))
        for address in sorted(missed):
            place, (home, _, kind) = places[address], self._sites[address]
            if source(address) not in told and not self._is_foreign(place):
                told.add(source(address))
                _, file, line = place.own_frame
                function = place.symbol or home.name
                yield Unreached(function, file or None, line or None, kind, module, address)

    def _is_foreign(self, place: Place) -> bool:
        is_pmdk = bool(place.frames) and libraries.may_be_pmdk(place.frames)
        is_entry = libraries.is_pmdk_entry(place.symbol, place.frames)
        return place.is_library or (self._links_pmdk() and (is_pmdk or is_entry))

    def _links_pmdk(self) -> bool:
        return bool(self._program.layout.functions_named("pmem_is_pmem"))

    def _was_reached(self, home: Function, instruction: Instruction) -> bool:
        if instruction.kind or instruction.flow is Flow.CALL:
            return bool({instruction.address, instruction.end - 1} & self._reached)
        return self._may_have_run(home, set())  # a tail call leaves no return address

    def _may_have_run(self, function: Function, asked: set[Function]) -> bool:
        asked.add(function)
        if any(address in function for address in self._reached):
            return True
        for caller in self._program.callers(function):
            for call in (call for call in calls_in(caller) if call.target == function.start):
                if call.end - 1 in self._reached or (
                    call.flow is not Flow.CALL
                    and caller not in asked
                    and self._may_have_run(caller, asked)
                ):
                    return True
        return False

    def _add_imported_calls(self) -> None:
        program, sources = self._program, set[int]()
        slots = {at for at, name in program.layout.imports.items() if _PERSISTING.fullmatch(name)}
        for span in program.image.code if slots else ():
            for use in _THROUGH_SLOT.finditer(
                program.image.read(span.start, span.end - span.start)
            ):
                at = span.start + use.start()
                if at + 6 + int.from_bytes(use[1], "little", signed=True) in slots:
                    calls = program.layout.references.from_code(at - _STUB_PREFIX, at + 1)
                    sources |= {at, *(call.source for call in calls)}
        for function in dict.fromkeys(filter(None, map(program.function_at, sorted(sources)))):
            for call in calls_in(function):
                is_stub = call.flow is Flow.COMPUTED_JUMP and not function.names
                if _PERSISTING.fullmatch(name := callee_name(program, call)) and not is_stub:
                    self._sites[call.address] = function, call, name

    def _add_helper_calls(self) -> None:
        """A helper persists what its caller has stored, and stores nothing itself."""
        waiting = [home for home, _, _ in self._sites.values()]
        if self._links_pmdk():
            linked = self._program.layout.functions_matching(re.compile(rb"pmem"))
            entries = [each for each in linked if _PERSISTING.fullmatch(each.name)]
            waiting += filter(None, (self._program.function_at(each.address) for each in entries))
        seen: set[Function] = set()
        while waiting:
            function = waiting.pop()
            if function not in seen and (
                _PERSISTING.fullmatch(function.name) or _is_helper(function)
            ):
                seen.add(function)
                for caller in self._program.callers(function):
                    waiting.append(caller)
                    for call in (c for c in calls_in(caller) if c.target == function.start):
                        self._sites[call.address] = caller, call, demangle(function.name)


def _is_helper(function: Function) -> bool:
    code = function.instructions.values()
    return function.end - function.start <= _LARGEST_HELPER and not any(
        stores_off_the_stack(each.decoded) for each in code if not each.kind
    )
