"""A binary's calls to PMDK's flush, drain and persist, and to fsync, as sites for `minimize`."""

from collections import defaultdict
from typing import NamedTuple

from bento.binary.facts.calls import Calls
from bento.binary.flow import Flow, Instruction, Program
from bento.judging.crash import Recording
from bento.running.events import Kind

# The search knows instructions, so each call goes by the one that has the same weaker form.
_KINDS = {"persist": Kind.CLFLUSH, "flush": Kind.CLWB, "drain": Kind.SFENCE}
_FUNCTIONS = {
    f"{library}_{verb}": kind for library in ("pmem", "pmemobj") for verb, kind in _KINDS.items()
}
_FUNCTIONS |= dict.fromkeys(("fsync", "fdatasync"), Kind.FILE_SYNC)
REPLICATES = "it also copies the range to the pool's replicas, if there are any"


class PmdkCall(NamedTuple):
    instruction: Instruction
    name: str
    kind: Kind
    flush_slot: int | None  # of the library's flush function, if the binary imports it

    @property
    def replicates(self) -> bool:
        """libpmemobj's flush also copies the range to each replica that a pool may ever have."""
        return self.name in ("pmemobj_flush", "pmemobj_persist")


def library_calls(
    program: Program, recording: Recording, module: int
) -> tuple[dict[int, PmdkCall], dict[int, list[tuple[int, Kind]]]]:
    """The calls that ran, and the flushes and fences under each."""
    returns = defaultdict(list)
    for site, kind in recording.executed():
        path = recording.trace.sites[site]
        if path.module != module and (own := [at for m, at in path.callers if m == module]):
            returns[own[0]].append((site, kind))
    names, slots = Calls(program, can_move=True), {n: s for s, n in program.layout.imports.items()}
    calls, under = {}, {}
    for end in returns:
        sites = returns[end]
        function = program.function_at(end - 1)
        for call in function.instructions.values() if function else ():
            if (
                call.end == end
                and call.flow is Flow.CALL
                and (name := names.imported(call)) in _FUNCTIONS
            ):
                kind, slot = _FUNCTIONS[name], slots.get(name.replace("persist", "flush"))
                if kind == Kind.FILE_SYNC:  # on a pool it is an MSYNC too, of the same site
                    sites = [site for site in sites if site[1] == kind]
                if name == "pmemobj_persist" and slot is None:
                    kind = Kind.CLFLUSHOPT  # which has no weaker form
                calls[call.address], under[call.address] = (
                    PmdkCall(call, name, kind, slot),
                    sites,
                )
    return calls, under
