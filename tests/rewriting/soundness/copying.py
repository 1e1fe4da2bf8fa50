"""A planner for tests, which copies every function that bento is willing to, flush or no flush.

In the copies it overwrites each register and flag that bento takes for free. If any was in use, or
a way in was missed, the program then goes wrong.
"""

import gc
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple
from unittest import mock

from bento.binary.elf import load_image
from bento.binary.facts.analyser import Analyser, Depth, FunctionFacts, _Transfers
from bento.binary.facts.graph import Edge, Graph, Likely
from bento.binary.facts.pointers import PointerTargets
from bento.binary.facts.semantics import Effect
from bento.binary.flow import Flow, Program
from bento.editing.writing import new_record, require_writable
from bento.rewriting.backends import emitter, native
from bento.rewriting.backends.assembler import Raw
from bento.rewriting.backends.encoding import encode
from bento.rewriting.backends.gates import function_code
from bento.rewriting.backends.placed import Written
from bento.rewriting.plan import EntryRoute, FunctionPlan, Version
from bento.rewriting.plan.detours import Detours
from bento.rewriting.rules.cpu import INTEL
from bento.rewriting.rules.draft import Draft, Insert, Settings
from bento.support.memory import collector_paused

DEPTH = Depth(summaries=False)
# What is known of so many functions is kept at a time.
BATCH = 400
# `cmp rsp` with itself, with -1 and with 0, so that a condition may come out either way.
COMPARISONS = [bytes.fromhex(text) for text in ("4839e4", "4883fcff", "4883fc00")]
GARBAGE = bytes.fromhex("0df0ad8b")


class Counts(NamedTuple):
    functions: int
    copied: int
    overwrites: int


@dataclass(frozen=True)
class Scramble:
    effect: ClassVar = Effect.QUIET
    reads: ClassVar = ()
    clobbers: tuple[int, ...]
    comparison: bytes


def _encode(op, instruction):
    if not isinstance(op, Scramble):
        return encode(op, instruction)
    moves = (bytes([0x48 | n >> 3, 0xC7, 0xC0 | n & 7]) + GARBAGE for n in op.clobbers)
    return [Raw(b"".join(moves) + op.comparison)]


class _AtEntries(Detours):
    """It takes the riskier detour, over several instructions, wherever that is allowed."""

    def _cut_off(self, detours, goals):
        return False

    def _within(self, instruction):
        """A jump to another part leads to nothing here, and may be that part's own detour."""
        leaves = instruction.flow is Flow.JUMP and instruction.target not in self._function
        return None if leaves else super()._within(instruction)


class _Guesses(PointerTargets):
    """Every call through a pointer is tested for a helper, as if that one flushed."""

    def __init__(self, analyser):
        super().__init__(analyser.program, analyser.calls, list)
        self._analyser = analyser
        self.helper = None

    def likely(self, function, instruction):
        analyser = self._analyser
        if name := analyser.calls.imported(instruction):
            own = [symbol.address for symbol in analyser.program.layout.functions_named(name)]
            slot = analyser.calls.slot(instruction) if instruction.target else None
            return Likely(tuple(filter(analyser.helper_at, own)), slot)
        return Likely((self.helper,)) if self.helper and instruction.target is None else Likely()


def _overwrite_what_is_free(draft):
    """At both ends of each block, and before one instruction in four."""
    steps = []
    for node in draft.graph.nodes:
        if node.instruction is None or len(node.predecessors) != 1:
            continue
        (before,), address = node.predecessors, node.instruction.address
        flows = {each.instruction and each.instruction.flow for each in (before, node)}
        if before.instruction is node.instruction or (flows == {Flow.NEXT} and address % 4):
            continue
        registers = tuple(draft.free_registers().before(node))
        comparison = COMPARISONS[address % 3] * draft.liveness.are_flags_dead_before(node)
        if registers or comparison:
            steps.append(Insert(Edge(before, node), Scramble(registers, comparison)))
    for step in steps:
        draft.apply(step)
    return len(steps)


def _facts(analyser, function, entries):
    """Numbering values takes half the time, and serves only to fold an inlined helper's tests."""
    graph = Graph(function, entries, _Transfers(analyser, DEPTH))
    inlined = (node.instruction for node in graph.nodes if node.context.call and node.instruction)
    if any(instruction.flow is Flow.BRANCH for instruction in inlined):
        return analyser.analyse(function, entries, DEPTH)
    unknown = FunctionFacts(*[None] * len(FunctionFacts._fields))
    return unknown._replace(graph=graph, liveness=analyser.liveness)


def _plan(analyser, function):
    plan, detours = FunctionPlan(function), _AtEntries(analyser, function, (), fits_anywhere=False)
    for group in detours.groups(analyser.ways_back(function, DEPTH), set(function.instructions)):
        facts = _facts(analyser, function, [detour.address for detour in group])
        draft = Draft(facts, Settings(INTEL), lambda node: None)
        plan.routes.append(EntryRoute(group, {Version.DEFAULT: draft}))
    return plan


def _functions(program):
    """Each with an analyser, which is renewed now and then so that memory stays bounded."""
    table = program.layout.unwind.all_entries()
    starts = {*table[1][:, 0].tolist(), *program.layout.symbols.function_ranges[0].tolist()}
    found = {bounds.start for bounds in map(program.layout.bounds_at, starts) if bounds}
    # Backtraces end in the entry point's function, so one that ends in a copy has been lost.
    found.discard(program.image.header.entry)
    helper = None
    for number, start in enumerate(sorted(found)):
        if number % BATCH == 0:
            for known in (program._functions, program._first_look, program.layout.sweep):
                known.cache_clear()
            gc.collect()
            analyser = Analyser(program)
            analyser.pointers = _Guesses(analyser)
        if (function := program.function_at(start)) is not None:
            if len(function.instructions) < 8 and analyser.helper_at(start):
                helper = start
            analyser.pointers.helper = helper
            yield analyser, function


def copy_everything(path, output, *, overwrites=True):
    """Without `overwrites`, the output has its whole record, and can be proved."""
    program = Program(load_image(path))
    require_writable(program.image)
    backend, code, functions, count = native.NativeBackend(program), {}, 0, 0
    with ExitStack() as stack:
        stack.enter_context(collector_paused())
        stack.enter_context(mock.patch.object(emitter, "encode", _encode))
        for analyser, function in _functions(program):
            functions += 1
            if not (plan := _plan(analyser, function)).routes:
                continue
            for route in plan.routes if overwrites else ():
                count += _overwrite_what_is_free(route.copies[Version.DEFAULT])
            # The code is kept, and not the graphs that it came from.
            routes = [route._replace(copies={}) for route in plan.routes]
            bare = FunctionPlan(replace(function, instructions={}), routes)
            code[bare] = function_code(plan, backend._addresses, has_gates=True)
        stack.enter_context(mock.patch.object(native, "function_code", lambda p, *_, **__: code[p]))
        if overwrites:
            stack.enter_context(mock.patch.object(Written, "describe_in"))
        backend.write(list(code), new_record("none"), output)
    output.chmod(0o755)
    return Counts(functions, len(code), count)
