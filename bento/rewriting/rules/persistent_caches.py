"""With persistent caches a visible store is durable, so flushes go, and so does what served them.

It needs `--assume persistent-caches`: eADR, CXL's global persistent flush, or a save window. The
output keeps the safe code too, and runs that if the kernel does not agree.

Non-temporal stores still need their fence, on either side, and an mfence still orders loads. So a
flush is first given the fences that make clwb as strong as it was. Then it goes, and the fences
that order nothing go after it. A call to libpmem's pmem_flush goes; pmem_persist and pmem_drain
become sfence. A loop that has nothing left to do skips to its last round, which leaves every
register as the whole loop would have.

A non-temporal store no longer saves a flush, and its fence still waits for the memory. So it
becomes an ordinary store, which is ordered at least as strongly. A loop with no call keeps
streaming, since a long copy gains from bypassing the cache.

While pmem_deep_*, pmem2_deep_flush or pmem_msync runs, the whole file runs its safe code.
"""

import re
from collections.abc import Iterator

from iced_x86 import Code, ConditionCode, Mnemonic, OpKind, Register

from bento.binary.facts.calls import PMEM_CALLS
from bento.binary.facts.graph import Node
from bento.binary.facts.loops import SimpleLoop, simple_loop
from bento.binary.facts.semantics import Effect, Move, semantics_of
from bento.binary.facts.windows import FORWARD, window
from bento.binary.flow import Flow, Function, Instruction, Program
from bento.binary.isa import CACHED_FORMS
from bento.rewriting.rules.draft import Draft, Insert, Replace, Step
from bento.rewriting.rules.ops import CachedStore, Sfence, SkipToLastRound

_DEEP_FLUSH = re.compile(rb"pmem_deep_|pmem2_deep_flush|pmem_msync")
_SETTING_OF_LIBPMEM = b"PMEM_NO_GENERIC_MEMCPY\0"
_COMPARISONS = (Code.CMP_RM64_R64, Code.CMP_R64_RM64, Code.CMP_RM64_IMM8, Code.CMP_RM64_IMM32)
_OPPOSITES = {"B": "AE", "BE": "A", "NE": "E", "L": "GE", "LE": "G"}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}
_CONDITIONS = {getattr(ConditionCode, name): name for name in _OPPOSITES}
# The conditions that hold while the first operand, or the second, is below the other.
_WHILE_BELOW = (("B", "BE", "NE", "L", "LE"), ("A", "AE", "NE", "G", "GE"))


def deep_flushes(program: Program) -> list[Function]:
    """The file's own functions that must reach the medium, whatever the caches promise."""
    symbols = program.layout.functions_matching(_DEEP_FLUSH)
    starts = {
        s.address for s in symbols if _DEEP_FLUSH.match(s.name.encode()) and "." not in s.name
    }
    return list(filter(None, map(program.function_at, sorted(starts))))


def hides_deep_flushes(program: Program) -> bool:
    """Whether libpmem was linked in and then stripped of the names that `deep_flushes` needs."""
    image = program.image
    has_own_copy = image.data.find(_SETTING_OF_LIBPMEM) >= 0 and not any(
        "libpmem.so" in name for name in image.needed
    )
    return has_own_copy and image.section(".symtab") is None and not deep_flushes(program)


def drop_flushes(draft: Draft) -> Iterator[Step]:
    for node in draft.flushes():
        if draft.is_weak_flush(node):
            yield Replace(node, None, "the caches are persistent")
        else:
            yield Replace(node, Sfence(), "the caches are persistent; the fence keeps its order")
    for node in draft.library_calls(PMEM_CALLS):
        op = None if node.contract == "pmem_flush" else Sfence()
        yield Replace(node, op, "the caches are persistent")


def cache_short_streams(draft: Draft) -> Iterator[Step]:
    # Beside a flush that may be there to invalidate, a store may have to bypass the cache too.
    if draft.left_alone:
        return
    for node in draft.graph.having(Effect.WEAK_STORE):
        if node.instruction and node.instruction.decoded.code in CACHED_FORMS:
            ahead = window(node, FORWARD, lambda each: each.effect is not Effect.UNKNOWN)
            if ahead.ends and node not in ahead.inside and not draft.skip_reason(node):
                yield Replace(node, CachedStore(), "the caches are persistent")


def skip_idle_loops(draft: Draft) -> Iterator[Step]:
    seen: set[Node] = set()
    for node in [node for node, op in draft.ops.items() if op is None]:
        loop = None if node in seen else simple_loop(node)
        seen.update(loop.nodes if loop else ())
        if (
            loop
            and (op := _skip(draft, loop))
            and draft.liveness.are_flags_dead_before(loop.nodes[0])
        ):
            for edge in loop.entries:
                yield Insert(edge, op, role="skip")


def _skip(draft: Draft, loop: SimpleLoop) -> SkipToLastRound | None:
    """One counter must be all that a round hands on to the next."""
    if any(node.effect is not Effect.QUIET or node.contract for node in loop.nodes):
        return None
    code = [node.instruction for node in loop.nodes if node.instruction and node not in draft.ops]
    branch = loop.again.source.instruction
    assert branch is not None
    counters = _carried(code)
    setters = [i for i in code[: code.index(branch)] if i.decoded.rflags_modified]
    if counters is None or len(counters) != 1 or not setters:
        return None
    (counter,), comparison = counters, setters[-1].decoded
    updates = [i for i in code if counter in semantics_of(i.data).written]
    stride = loop.stride(draft.values.before(loop.again.source)[counter], draft.values)
    if len(updates) != 1 or not stride or stride & (stride - 1) or not 0 < stride < 1 << 30:
        return None
    # The last round may leave at its test, so nothing after that may be left stale by the skip.
    late = code[code.index(branch) :]
    if code.index(updates[0]) < code.index(setters[-1]) and any(
        semantics_of(i.data).written for i in late
    ):
        return None
    if comparison.code not in _COMPARISONS or comparison.op0_kind != OpKind.REGISTER:
        return None
    compared = [comparison.op0_register - Register.RAX, comparison.op1_register - Register.RAX]
    written = {number for i in code for number in semantics_of(i.data).written}
    condition = _CONDITIONS.get(branch.decoded.condition_code)
    if [number for number in compared if number in written] != [counter] or condition is None:
        return None
    if not branch.decoded.is_jcc_short_or_near:
        return None
    if loop.again.source.successors[0] is loop.again.target:
        condition = _OPPOSITES[condition]
    if condition not in _WHILE_BELOW[compared.index(counter)]:
        return None
    return SkipToLastRound(counter, setters[-1], stride, is_signed=condition[0] in "LG")


def _carried(code: list[Instruction]) -> set[int] | None:
    """The registers that a round reads before it sets them; None if it does more than count."""
    read: set[int] = set()
    written: set[int] = set()
    for instruction in code:
        meaning = semantics_of(instruction.data)
        if instruction.flow in (Flow.BRANCH, Flow.JUMP):
            continue
        if instruction.decoded.mnemonic in (Mnemonic.CMP, Mnemonic.NOP) and not meaning.accesses:
            read |= set(meaning.read) - written
            continue
        if meaning.move is Move.OTHER or meaning.accesses:
            return None
        read |= set(meaning.read) - written
        written.update(meaning.written)
    return read & written
