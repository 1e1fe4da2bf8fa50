"""The functions that flush what they are given, and those that call them.

It is all guesswork, which decides only where prefetches go.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property

from bento.binary.elf import abi
from bento.binary.elf.words import imported_addresses
from bento.binary.facts import signatures
from bento.binary.facts.accesses import Accesses, Range, Summary, is_call
from bento.binary.facts.calls import PMEM_FLUSHES, Calls
from bento.binary.facts.dominators import Dominators
from bento.binary.facts.expressions import birth, likeness, substituted
from bento.binary.facts.graph import Graph, Likely, Node
from bento.binary.facts.guesses import ARGUMENTS, Guesses
from bento.binary.facts.operands import Operation, form_of
from bento.binary.facts.pointer_calls import is_searchable, pointer_callers
from bento.binary.facts.pointers import PointerTargets
from bento.binary.facts.semantics import RAX, Memory
from bento.binary.facts.signatures import FLUSHING_NAMES, GETTERS, SIGNATURES, Signature
from bento.binary.facts.values import ZERO, Value
from bento.binary.flow import Flow, Function, Instruction, Program

_MAX_BYTES, _MAX_RANGES, _MAX_WRAPPERS, _MAX_CALLERS = 1200, 8, 4, 32
_THROUGH_POINTER = re.compile(
    rb"\xff[\x10-\x17\x20-\x27\x50-\x57\x60-\x67\x90-\x97\xa0-\xa7\xd0-\xe7]"
)
_LINKED_IN = re.compile(rb"pmem(obj)?_(x?persist|x?flush|mem)")
# A variable's address, or a field's offset in whatever holds it.
_Slot = tuple[bool, int]


class Persisters:
    def __init__(
        self, program: Program, linked: Sequence[Program], is_kept: Callable[[Node], bool]
    ) -> None:
        """Flushes that `is_kept` picks out are not there to persist."""
        self._program = program
        self._linked = linked
        self._is_kept = is_kept
        self._calls = Calls(program, can_move=True)
        self._imports = PointerTargets(program, self._calls, list)
        self._flushers: dict[int, Summary] = {}
        self._calls_in_loops = cache(self._find_calls_in_loops)
        self._writer_at = cache(self._find_writer)

    @cached_property
    def callers(self) -> set[Function]:
        """The functions with a call that flushes."""
        program, layout = self._program, self._program.layout
        found = set(self._imports.callers_of_imports(FLUSHING_NAMES | self._foreign.keys()))
        for symbol in layout.functions_matching(_LINKED_IN):
            if symbol.name in FLUSHING_NAMES and (callee := program.function_at(symbol.address)):
                found.update(program.callers(callee))
        found.update(self._pointer_users)
        homes = {site.home for site in program.sites if site.kind.is_flush}
        front = {function for function in found | homes if not self.is_copying_routine(function)}
        for _ in range(_MAX_WRAPPERS):
            wrappers = [f for f in sorted(front, key=lambda f: f.start) if self._note_flusher(f)]
            front = {caller for wrapper in wrappers for caller in program.callers(wrapper)}
            names = (name for wrapper in wrappers for name in wrapper.names)
            front.update(self._imports.callers_of_imports(names))
            found |= front
        return found

    def flushes(self, function: Function, instruction: Instruction) -> bool:
        if function not in self.callers:
            return False
        if instruction.target is None and function in self._pointer_users:
            return True
        return self._name(instruction) in FLUSHING_NAMES or bool(self._flusher(instruction))

    def is_copying_routine(self, function: Function) -> bool:
        return self._is_libpmem or bool(signatures.COPYING_ROUTINE.match(function.name))

    def is_always_given(self, function: Function, register: int) -> bool:
        """Whether loops call it, and each passes the same value in that register every round."""
        program, calls = self._program, []
        callers = set(program.callers(function))
        if is_taken := program.is_taken(function):
            nearest = sorted(self._pointer_callers, key=lambda start: abs(start - function.start))
            callers.update(filter(None, map(program.function_at, nearest[:_MAX_CALLERS])))
        for caller in sorted(callers, key=lambda caller: caller.start)[:_MAX_CALLERS]:
            for target, steady in self._calls_in_loops(caller):
                if target == function.start or (target is None and is_taken):
                    calls.append(register in steady)
        return bool(calls) and all(calls)

    def exported(self) -> dict[str, Summary]:
        """The summaries that other files can use, by name."""
        starts = self._flushers if self.callers or self._flushers else {}
        functions = filter(None, map(self._program.function_at, starts))
        return {name: self._flushers[f.start] for f in functions for name in f.names}

    def named(self, node: Node) -> Signature | None:
        assert node.instruction is not None
        return SIGNATURES.get(self._name(node.instruction))

    def pointed_to(self, node: Node, guesses: Guesses) -> tuple[Signature, bool] | None:
        assert node.instruction is not None
        if node.instruction.target is not None or self._name(node.instruction):
            return None
        pointer = guesses.read(node, form_of(node.instruction.data).target)
        origin, known = guesses.origin(pointer), None
        if isinstance(origin, Node):
            known = origin.instruction and GETTERS.get(self._name(origin.instruction))
        elif origin is not None:
            is_variable, offset = slot = _slot(origin, guesses)
            name = self._program.layout.imports.get(offset, "") if is_variable else ""
            known = SIGNATURES.get(name) or self._pointer_slots.get(slot)
        if known:
            return known, False
        return (self._pointer_signature, True) if self._pointer_signature else None

    def flusher(self, node: Node) -> Summary | None:
        assert node.instruction is not None
        return self._flusher(node.instruction)

    def writer(self, node: Node) -> Summary | None:
        assert node.instruction is not None
        start = self._own_callee(node.instruction)
        return None if start is None else self._writer_at(start)

    @cached_property
    def _is_libpmem(self) -> bool:
        return any(
            map(signatures.LIBPMEM.match, self._program.image.dynamic_strings(abi.DT_SONAME))
        )

    @cached_property
    def _pointer_callers(self) -> list[int]:
        program = self._program
        return [code[0].ip for code in pointer_callers(program)] if is_searchable(program) else []

    def _find_calls_in_loops(self, function: Function) -> list[tuple[int | None, set[int]]]:
        """The target of each, and the arguments that its loop does not change."""
        if function.start not in function.instructions:
            return []
        dominators = Dominators(_plain_graph(function))
        guesses, found = Guesses(dominators, lambda node: False), []
        for node in filter(is_call, dominators.order):
            assert node.instruction is not None
            if (loops := dominators.loops(node)) and not self._calls.imported(node.instruction):
                registers, head = guesses.before(node), dominators.rank[loops[0]]
                steady = {number for number in ARGUMENTS if birth(registers[number]) < head}
                found.append((node.instruction.target, steady))
        return found

    def _name(self, instruction: Instruction) -> str:
        layout, target = self._program.layout, instruction.target
        return (layout.callee_name(target) if target else self._calls.imported(instruction)) or ""

    def _own_callee(self, instruction: Instruction) -> int | None:
        own = self._program.layout.functions_named(self._calls.imported(instruction) or "")
        return own[0].address if own else instruction.target

    def _flusher(self, instruction: Instruction) -> Summary | None:
        own = self._flushers.get(self._own_callee(instruction) or 0)
        return own or self._foreign.get(self._name(instruction))

    @cached_property
    def _foreign(self) -> dict[str, Summary]:
        found: dict[str, Summary] = {}
        wanted = set(self._program.layout.imports.values()) - SIGNATURES.keys()
        for other in self._linked:
            if other is not self._program and not _is_pmdk(other):
                exported = Persisters(other, (), lambda node: False).exported()
                found |= {name: exported[name] for name in wanted & exported.keys()}
        return found

    def _look_into(self, function: Function) -> Accesses | None:
        if (
            function.end - function.start > _MAX_BYTES
            or function.start not in function.instructions
        ):
            return None
        return Accesses(_plain_graph(function), self)

    def _note_flusher(self, function: Function) -> bool:
        """Whether that changed what is known of it."""
        layout = self._program.layout
        is_used = layout.is_called(function.start) and function.name not in SIGNATURES
        if not is_used or (accesses := self._look_into(function)) is None:
            return False
        arguments = _arguments(accesses)
        flushes = (
            _in_arguments(flush, arguments)
            for flush in accesses.all_flushes()
            if is_call(flush.node) or not self._is_kept(flush.node)
        )
        ranges = tuple(flush for flush in flushes if flush.start.terms)[:_MAX_RANGES]
        if len(ranges) <= len(self._flushers.get(function.start, Summary()).flushes):
            return False
        self._flushers[function.start] = Summary(arguments, flushes=ranges)
        return True

    def _find_writer(self, start: int) -> Summary | None:
        """The writes that it always makes, to memory that it neither loads nor flushes."""
        function = self._program.function_at(start)
        if function is None or function.start != start or start in self._flushers:
            return None
        if function.end - start > _MAX_BYTES or start not in function.instructions:
            return None
        accesses = Accesses(graph := _plain_graph(function), _LibrariesOnly(self))
        arguments, loaded = _arguments(accesses), {r.start.terms for r in accesses.loads.values()}
        writes = [
            write._replace(size=write.size and likeness(write.size))
            for write in accesses.all_writes()
            if write.start.terms not in loaded
            and graph.entries[0] in accesses.dominators.leading_to(write.node)
        ]
        return None if accesses.streams else Summary(arguments, writes=tuple(writes[:_MAX_RANGES]))

    @cached_property
    def _pointer_signature(self) -> Signature | None:
        """What a call through a pointer may be, in a file that is known to flush that way."""
        names = self._program.image.dynamic_strings(abi.DT_SONAME)
        if any(map(signatures.LIBPMEMOBJ.match, names)):
            return signatures.POOL_PERSIST
        has_getter = not GETTERS.keys().isdisjoint(self._program.layout.imports.values())
        return signatures.PERSIST if has_getter or self._points_to_libpmem else None

    @property
    def _points_to_libpmem(self) -> bool:
        """As a program does that picks `pmem_persist` or `msync` by the kind of its file."""
        if self._is_libpmem or not self._calls.has_libpmem:
            return False
        return not PMEM_FLUSHES.isdisjoint(imported_addresses(self._program.image).values())

    @cached_property
    def _pointer_users(self) -> set[Function]:
        image, layout = self._program.image, self._program.layout
        if not self._pointer_signature or not is_searchable(self._program):
            return set()
        bounds = {
            layout.bounds_at(start + match.start())
            for start, end in image.code
            for match in _THROUGH_POINTER.finditer(image.read(start, end - start))
        }
        functions = (self._program.function_at(each.start) for each in bounds if each)
        return set(filter(self._flushes_through_pointer, filter(None, functions)))

    def _flushes_through_pointer(self, function: Function) -> bool:
        pointers = (
            i
            for i in function.instructions.values()
            if i.flow in (Flow.CALL, Flow.COMPUTED_JUMP) and i.target is None
        )
        if function.start not in function.instructions or all(map(self._name, pointers)):
            return False
        accesses = Accesses(_plain_graph(function), _LibrariesOnly(self))
        return any(not flush.is_tentative for flush in accesses.all_flushes()) or any(
            map(accesses.flush_of, accesses.all_writes())
        )

    @cached_property
    def _pointer_slots(self) -> dict[_Slot, Signature]:
        """Where the program keeps the pointers that libpmem2 gave it."""
        users = set(self._imports.callers_of_imports(GETTERS))
        return {slot: kind for function in users for slot, kind in self._kept_pointers(function)}

    def _kept_pointers(self, function: Function) -> Iterator[tuple[_Slot, Signature]]:
        graph = _plain_graph(function)
        guesses, results = Guesses(Dominators(graph), lambda node: False), {}
        for node in graph.nodes:
            if node.instruction is None:
                continue
            form = form_of(node.instruction.data)
            if is_call(node) and (kind := GETTERS.get(self._name(node.instruction))):
                results[guesses.after(node)[RAX]] = kind
            elif form.operation is Operation.COPY and isinstance(form.target, Memory):
                if kind := results.get(guesses.sources(node)[0]):
                    yield _slot(guesses.address(node, form.target), guesses), kind


class _LibrariesOnly:
    def __init__(self, persisters: Persisters) -> None:
        self.named, self.pointed_to = persisters.named, persisters.pointed_to

    def flusher(self, node: Node) -> None:
        return None

    writer = flusher


class _NothingInlined:
    def helper(self, address: int, key: tuple[int, ...]) -> None:
        return None

    def likely(self, function: Function, instruction: Instruction) -> Likely:
        targets = function.tables.get(instruction.address, ())
        return Likely(tuple(target for target in targets if target in function.instructions))

    def stays(self, function: Function, instruction: Instruction) -> bool:
        return instruction.end not in function.instructions

    def checks_return_addresses(self, function: Function) -> bool:
        return False

    def contract(self, instruction: Instruction) -> None:
        return None


def _plain_graph(function: Function) -> Graph:
    return Graph(function, [function.start], _NothingInlined())


def _arguments(accesses: Accesses) -> tuple[Value, ...]:
    registers = accesses.guesses.before(accesses.dominators.order[0])
    return tuple(registers[number] for number in ARGUMENTS)


def _in_arguments(flush: Range, arguments: tuple[Value, ...]) -> Range:
    """What else its start depends on is left out, and then its size says nothing."""
    start = likeness(flush.start)
    kept = substituted(start, lambda symbol: symbol.value if symbol.value in arguments else ZERO)
    size = flush.size and likeness(flush.size)
    return flush._replace(start=kept or ZERO, size=size if kept == start else None)


def _slot(address: Value, guesses: Guesses) -> _Slot:
    return address.terms == guesses.image.terms, address.offset


def _is_pmdk(program: Program) -> bool:
    return any(name.startswith("libpmem") for name in program.image.dynamic_strings(abi.DT_SONAME))
