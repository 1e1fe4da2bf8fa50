"""The calls that may reach a function, in its own file and in those that are loaded with it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bento.binary.elf import abi
from bento.binary.elf.words import first_value, imported_addresses
from bento.binary.facts.calls import Calls
from bento.binary.facts.invalidation.accesses import Accesses, Call
from bento.binary.facts.invalidation.addresses import Address
from bento.binary.facts.invalidation.parameters import unread_arguments
from bento.binary.facts.invalidation.parts import Parts
from bento.binary.facts.invalidation.summaries import Summary, library_summary
from bento.binary.facts.pointer_calls import own_code
from bento.binary.facts.semantics import RDI
from bento.binary.flow import Flow, Function, Instruction, Program, SiteKind
from bento.binary.flow.references import LEA

# The largest callee that is looked into, by how many more calls may be followed below it.
# Without optimisation, C++ and Rust get to a pointer through many small functions.
_SUMMARISED_BYTES = (0, 128, 128, 128, 128, 200, 400, 1200)
_MAX_ENTERED_BYTES, _MAX_FENCE_DEPTH = 32 << 10, 3
_POINTER = 8
_MAX_SETTERS = 4
_MAX_TABLE_BYTES = 512
_SMALL_PROGRAM = 1 << 20
# The opcode of `jmp [rip+slot]`, with or without a `bnd` prefix and an `endbr64`.
_BEFORE_STUBS_SLOT = (2, 3, 6, 7)
_CHUNK = 1 << 20
# A helper's users are linked beside it. Further off, only a call through its variable counts.
_NEIGHBOURHOOD, _MAX_NEIGHBOURING_BYTES = 128 << 10, 32 << 10
_TYPE_NAME = re.compile(rb"\*?(\d+[A-Za-z_]|[NZ][\dS])")
_THROUGH_POINTER = re.compile(
    rb"\xff[\x10-\x17\x20-\x27\x50-\x57\x60-\x67\x90-\x97\xa0-\xa7\xd0-\xe7]"
)


class Site(NamedTuple):
    file: "File"
    function: Function
    address: int

    @property
    def stays_in_its_function(self) -> bool:
        """Whether it is a jump between a function's parts, and no call."""
        jump = self.function.instructions[self.address]
        is_jump = jump.flow is not Flow.CALL
        return is_jump and (jump.target or 0) in self.file.parts.whole(self.function)


class Callers(NamedTuple):
    sites: list[Site]
    are_all_seen: bool


class File:
    def __init__(self, program: Program, others: Sequence["File"]) -> None:
        """`others` are all the files of the process, in load order, this one included."""
        self.program = program
        self._others = others
        self.parts = Parts(program)
        self._calls = Calls(program, can_move=False)
        self._accesses = cache(self._evaluate)
        self._summary = cache(lambda function, depth: self._accesses(function, depth).summary())
        self._variables_holding = cache(self._find_variables_holding)
        self._unread = cache(partial(unread_arguments, program.image))
        self._is_method_at = cache(self._find_method_at)
        self.callers = cache(self._find_callers)

    def accesses(self, function: Function) -> Accesses:
        return self._accesses(self.parts.owner(function), len(_SUMMARISED_BYTES) - 1)

    def callee(self, caller: Accesses, at: int) -> Accesses | None:
        """The function of this file that a direct call goes to, unless its use is known."""
        file, callee = self._called(caller.function.instructions[at])
        return self.accesses(callee) if callee and file is self else None

    def mfences_of_call(
        self, caller: Accesses, at: int, depth: int = _MAX_FENCE_DEPTH
    ) -> Iterator[Site]:
        is_call = depth and at in caller.calls and at in caller.mfences
        file, callee = self._called(caller.function.instructions[at]) if is_call else (self, None)
        if callee is not None:
            inner = file.accesses(callee)
            for address in sorted(inner.mfences):
                yield Site(file, callee, address)
                yield from file.mfences_of_call(inner, address, depth - 1)

    def _called(self, call: Instruction) -> tuple["File", Function | None]:
        file, target = self, call.target
        if imported := self._calls.imported(call):
            file, target = self._definition(imported)
        bounds = file.program.layout.bounds_at(target) if target else None
        if not bounds or bounds.start != target or bounds.end - target > _MAX_ENTERED_BYTES:
            return file, None
        callee = file.program.function_at(target)
        is_unknown = callee and callee.instructions and not any(map(library_summary, callee.names))
        return file, callee if is_unknown else None

    def _evaluate(self, function: Function, depth: int) -> Accesses:
        summary_of = cache(lambda call: self._summary_of(call, depth))
        return Accesses(self.program.image, self.parts.whole(function), summary_of, self._unread)

    def _summary_of(self, call: Instruction, depth: int) -> Summary | None:
        layout, imported = self.program.layout, self._calls.imported(call)
        name = imported or (layout.callee_name(call.target) if call.target else None)
        if known := name and library_summary(name):
            return known
        file, target = self, call.target
        if imported:
            file, target = self._definition(imported)
        bounds = file.program.layout.bounds_at(target) if target and depth else None
        if not bounds or bounds.start != target or bounds.end - target > _SUMMARISED_BYTES[depth]:
            return None
        callee = file.program.function_at(target)
        summary = file._summary(callee, depth - 1) if callee and callee.instructions else None
        if summary and file is not self:
            shared = tuple(each for each in summary.accesses if each.address.arguments)
            return Summary(shared, summary.has_mfence)
        return summary

    def _definition(self, name: str) -> tuple["File", int | None]:
        if own := self.program.layout.functions_named(name):
            return self, own[0].address
        others = (each for each in self._others if each is not self and name in each._exports)
        return next(((each, each._exports[name]) for each in others), (self, None))

    @cached_property
    def _exports(self) -> dict[str, int]:
        """Only a file that flushes is looked into."""
        symbols, code = self.program.layout.symbols, self.program.image.code
        if not any(site.kind.is_flush for site in self.program.sites):
            return {}
        starts = set(symbols.exported(code[0].start, code[-1].end))
        return {symbol.name: start for start in sorted(starts) for symbol in symbols.at(start)}

    def _find_callers(self, callee: Function, by_pointer: bool) -> Callers:
        program, callee = self.program, self.parts.owner(callee)
        sites = [
            Site(self, caller, address)
            for caller in program.callers(callee)
            for address, instruction in caller.instructions.items()
            if instruction.target == callee.start
        ]
        are_all_seen = True
        if program.layout.symbols.exported(callee.start, callee.start + 1):
            imported = [site for file in self._others for site in file.importers(callee.names)]
            are_all_seen = any(site.file is not self for site in imported)
            # A program exports its functions for the sake of libraries that are not at hand.
            are_all_seen |= bool(sites) and not self._is_library
            sites += imported
            for file in self._others if by_pointer else ():
                if file._slots_named(callee) and not file._stands_in_for_clwb(callee):
                    sites += file._calls_through_pointers(callee)
        if by_pointer and program.is_taken(callee) and not self._stands_in_for_clwb(callee):
            indirect = list(self._calls_through_pointers(callee))
            # A library may hand the pointer out, as in a table of operations.
            are_all_seen &= bool(indirect or not self._is_library)
            sites += indirect
        return Callers(list(dict.fromkeys(sites)), are_all_seen)

    @property
    def _is_library(self) -> bool:
        image = self.program.image
        is_program = image.interpreter or image.dynamic_value(abi.DT_FLAGS_1) & abi.DF_1_PIE
        return image.is_position_independent and not is_program

    def importers(self, names: Collection[str]) -> Iterator[Site]:
        program = self.program
        slots = {slot for slot, name in program.layout.imports.items() if name in names}
        places, stubs = self._mentions(slots), self._stubs(slots)
        sources = [
            reference.source
            for stub in sorted(stubs)
            for reference in program.layout.references.from_code(stub, stub + 1)
            if reference.kind != LEA
        ]
        for caller in self._functions_at(sources):
            for address, instruction in caller.instructions.items():
                if instruction.target in stubs:
                    yield Site(self, caller, address)
        for user in self._functions_at(places):
            if not self._is_linkage_table(user):
                yield from self._calls_by_pointer(user, slots, guessed=None)

    def _stubs(self, slots: set[int]) -> set[int]:
        starts = (at - length for at in self._mentions(slots) for length in _BEFORE_STUBS_SLOT)
        return {each for each in starts if self.program.layout.stub_slot(each) in slots}

    def _is_linkage_table(self, function: Function) -> bool:
        tables = (s for s in self.program.image.sections if s.name.startswith(".plt"))
        return any(0 <= function.start - table.address < table.size for table in tables)

    def _defines(self, function: Function) -> bool:
        return self.program.function_at(function.start) is function

    @cached_property
    def _slots_by_name(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for slot, name in imported_addresses(self.program.image).items():
            found[name].append(slot)
        return found

    def _slots_named(self, function: Function) -> set[int]:
        """Where the dynamic linker puts the address of an export, of this file or another."""
        return {slot for name in function.names for slot in self._slots_by_name.get(name, ())}

    def _data_holding(self, function: Function) -> set[int]:
        layout, start = self.program.layout, function.start
        own = layout.references.from_data(start, start + 1) if self._defines(function) else []
        return {place for _, place in own} | self._slots_named(function) - layout.imports.keys()

    def _calls_through_pointers(self, callee: Function) -> Iterator[Site]:
        slots = self._variables_holding(callee)
        is_small = sum(end - start for start, end in self.program.image.code) < _SMALL_PROGRAM
        may_guess = is_small or not slots
        neighbours = self._neighbours(callee) if may_guess else []
        for caller in dict.fromkeys([*self._functions_at(self._mentions(slots)), *neighbours]):
            yield from self._calls_by_pointer(caller, slots, callee if may_guess else None)

    def _calls_by_pointer(
        self, caller: Function, slots: set[int], guessed: Function | None
    ) -> Iterator[Site]:
        """Those through the variables, and any others that could reach the `guessed` function."""
        indirect = [
            address
            for address, each in caller.instructions.items()
            if each.flow in (Flow.CALL, Flow.COMPUTED_JUMP) and each.target is None
            if address not in caller.tables and each.rip_target in (None, *slots)
        ]
        for address in indirect:
            call = self._accesses(caller, 0).calls.get(address)
            if call and (
                _is_read_from(call.target, slots) or (guessed and self._may_reach(call, guessed))
            ):
                yield Site(self, caller, address)

    def _may_reach(self, call: Call, callee: Function) -> bool:
        """Not if it goes through a variable, or to another method of its object."""
        place = call.target.loaded_from
        if place is None:
            return bool(call.target.terms)
        if place.loaded_from == call.before.registers[RDI]:
            return self._is_method_at(callee, place.offset)
        return bool(place.terms or place.loops)

    def _find_method_at(self, function: Function, offset: int) -> bool:
        """Whether a table of methods holds it that far from its start."""
        image = self.program.image
        for slot in self._data_holding(function):
            table = slot - offset
            before, first = (
                image.is_code(first_value(image, at)) for at in (table - _POINTER, table)
            )
            # One of C's may start with a name or a version, and only data may point to it.
            taken = self.program.entrances.last_taken(table, slot + 1)
            if (first and not before) or taken == table:
                return True
            if taken is None and not first and 0 < offset < _MAX_TABLE_BYTES:
                is_of_a_class = any(map(self._points_to_a_type, range(table, slot, _POINTER)))
                if not is_of_a_class and not self._mentions({slot}):
                    return True
        return False

    def _points_to_a_type(self, place: int) -> bool:
        """As the word before a C++ class's first method does."""
        image = self.program.image
        name = first_value(image, first_value(image, place) + _POINTER)
        return bool(_TYPE_NAME.match(image.read(name, 4)))

    def _stands_in_for_clwb(self, callee: Function) -> bool:
        """Whether its one variable holds a clwb helper on other CPUs. Then no one who calls
        through that relies on an invalidation."""
        slots, sites = self._variables_holding(callee), self.program.sites
        evicting = {s.home for s in sites if s.kind.is_flush and s.kind is not SiteKind.CLWB}
        others = {site.home for site in sites if site.kind is SiteKind.CLWB} - evicting
        return len(slots) == 1 and any(
            self.program.is_taken(other) and self._variables_holding(other) == slots
            for other in others
        )

    def _find_variables_holding(self, callee: Function) -> set[int]:
        """Those that start with its address, or that code which takes or is given it stores to."""
        program, start = self.program, callee.start
        slots = self._data_holding(callee)
        imported = self._slots_named(callee) - slots
        places = self._mentions(imported)
        if not program.image.is_position_independent:
            places += self._mentions(self._stubs(imported))
        if self._defines(callee):
            references = program.layout.references.from_code(start, start + 1)
            places += (each.source for each in references if each.kind == LEA)
            if not program.image.is_position_independent:
                places += self._mentions({start})
        for taker in self._functions_at(places):
            for function in [taker, *program.callers(taker)[:_MAX_SETTERS]]:
                slots |= {
                    access.address.offset + word
                    for accesses in self._accesses(function, len(_SUMMARISED_BYTES) - 2).at.values()
                    for access in accesses
                    if access.is_store and not access.address.terms and access.size >= _POINTER
                    for word in range(0, min(access.size, 2 * _POINTER), _POINTER)
                }
        # A null pointer names no variable, and would match every four zeros in the code.
        return slots - {0}

    def _neighbours(self, callee: Function) -> list[Function]:
        places, middle = [], callee.start
        if not self._defines(callee):
            takers = self._mentions(self._slots_named(callee))
            middle = takers[0] if takers else self.program.image.code[0].start
        for start, end in own_code(self.program):
            low, high = (
                max(start, middle - _NEIGHBOURHOOD),
                min(end, middle + _NEIGHBOURHOOD),
            )
            code = self.program.image.read(low, high - low) if low < high else b""
            places += [low + match.start() for match in _THROUGH_POINTER.finditer(code)]
        layout = self.program.layout
        places.sort(key=lambda place: abs(place - middle))
        nearest = list(dict.fromkeys(filter(None, map(layout.bounds_at, places))))
        totals = accumulate((bounds.end - bounds.start for bounds in nearest), initial=0)
        within = (
            b for b, size in zip(nearest, totals, strict=False) if size < _MAX_NEIGHBOURING_BYTES
        )
        return self._functions_at([bounds.start for bounds in within])

    def _functions_at(self, places: list[int]) -> list[Function]:
        return list(dict.fromkeys(filter(None, map(self.program.function_at, places))))

    def _mentions(self, addresses: set[int]) -> list[int]:
        """The places of four bytes of code that could name one of them."""
        image, wanted, found = self.program.image, sorted(addresses), []
        for start, end in own_code(self.program) if wanted else ():
            for first in range(start, end, _CHUNK):
                size = min(_CHUNK, end - first)
                data = image.read(first, size + 4).ljust(size + 4, b"\0")
                fields = np.ndarray(size, "<i4", data, strides=(1,))
                relative = fields + np.arange(first + 4, first + 4 + size)
                for named in [relative] if image.is_position_independent else [relative, fields]:
                    near = np.flatnonzero((named >= wanted[0]) & (named <= wanted[-1]))
                    found += (first + near[np.isin(named[near], wanted)]).tolist()
        return found


def _is_read_from(target: Address, slots: set[int]) -> bool:
    """From one of the variables, or from a table that starts there."""
    place = target.loaded_from
    return place is not None and place.offset in slots
