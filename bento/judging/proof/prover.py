"""Decides whether a pair of files can be judged, and proves each changed function."""

import filecmp
from collections.abc import Collection

from bento.binary.elf import (
    Image,
    PatchedFunction,
    Record,
    build_id,
    demangle,
    load_image,
    read_record,
)
from bento.judging.proof.files import (
    MismatchError,
    gained_permissions,
    start_up,
    starts_alike,
    stray_changes,
)
from bento.judging.proof.functions import FunctionProver
from bento.judging.proof.instructions import Code
from bento.judging.proof.results import FunctionProof, Proof, Unproved
from bento.judging.proof.ways_in import DETOUR_SIZE
from bento.support.assumptions import (
    Assumption,
    names_of,
)
from bento.support.files import StrPath
from bento.support.memory import collector_paused
from bento.support.progress import Progress

START_UP = "bento's start-up code"
_MINIMIZED = "minimize removed flushes on the evidence of crash tests: it is asserted, not proved"


def prove(
    original: StrPath,
    patched: StrPath,
    assume: Collection[Assumption] = (),
    progress: Progress | None = None,
) -> Proof:
    """`assume` adds to the assumptions that the record names. `progress` is told how many
    functions are done, and of how many."""
    old, new = load_image(original), load_image(patched)
    proof = Proof(str(original), str(patched))
    if filecmp.cmp(original, patched, shallow=False):
        return proof
    record, earlier = read_record(new), read_record(old)
    try:
        if record is None:
            raise MismatchError("it has no record of a patch")
        proof.assume = record.assume = sorted({*record.assume, *names_of(assume)})
        proof.cause = _why_not_provable(record)
        if proof.cause is None:
            with collector_paused():
                _prove(old, new, record, earlier, proof, progress or (lambda done, total: None))
    except MismatchError as mismatch:
        proof.cause = f"it is not bento's output for {original}: {mismatch}"
    proof.cause = proof.cause and f"{patched}: {proof.cause}"
    return proof


def _why_not_provable(record: Record) -> str | None:
    if record.format < 2:
        return "an older bento patched it, in a way that cannot be proved; patch the original again"
    if record.backend != "native":
        return "e9patch's output cannot be proved; use the native back end"
    return None


def _prove(
    old: Image, new: Image, record: Record, earlier: Record | None, proof: Proof, progress: Progress
) -> None:
    identity = (earlier and earlier.original_build_id) or build_id(old)
    if record.original_build_id != identity:
        raise MismatchError("its record names another build ID")
    known = earlier.functions if earlier else []
    functions = [function for function in record.functions if function not in known]
    progress(0, len(functions))
    changed = {at + n for each in functions for at in each.detours for n in range(DETOUR_SIZE)}
    minimized = record.extra.get("minimized")
    if is_minimized := minimized != (earlier.extra.get("minimized") if earlier else None):
        code = Code(old, {}, range(1 << 62))
        edits = _addresses_in(minimized.get("edits") if isinstance(minimized, dict) else None)
        changed.update(at + n for at in edits for n in range(code[at].length))
        proof.cause = _MINIMIZED
    if stray := stray_changes(old, new, changed):
        proof.faults.append(f"the original's code has changed at {stray[0]:#x}")
    proof.faults += gained_permissions(old, new)
    if not functions and starts_alike(old, new):
        return
    hook = start_up(old, new)
    if hook is None:
        proof.faults.append(
            "its start-up code is not this bento's, or does not go on to the original's"
        )
        return
    redirected = _addresses_in(record.extra.get("redirects"))
    prover = FunctionProver(old, new, record, hook)
    for each in functions:
        proof.functions.append(_judge(prover, each, is_minimized or each.start in redirected))
        progress(len(proof.functions), len(functions))
    new_code = [range(each.code[0], sum(each.code)) for each in functions]
    for pad in prover.moved_pads.outside(new_code)[:1]:
        proof.faults.append(f"exceptions land at {pad:#x}, in new code of no function")
    proof.trusted = sorted({START_UP, *prover.trusted})
    if not proof.unproved:
        proof.faults += (
            f"{name} may run without its flushes" for name in prover.unguarded_deep_flushes
        )
    if any(function.asserted for function in proof.functions):
        proof.cause = proof.cause or "what --redirect replaces is asserted, not proved"


def _addresses_in(entries: object) -> set[int]:
    """Those of a list in the record, which may hold anything."""
    found = (
        (e.get("address") for e in entries if isinstance(e, dict))
        if isinstance(entries, list)
        else ()
    )
    return {address for address in found if isinstance(address, int) and address >= 0}


def _judge(prover: FunctionProver, function: PatchedFunction, is_asserted: bool) -> FunctionProof:
    name = demangle(function.name)
    try:
        prover.prove(function, is_asserted=is_asserted)
    except Unproved as failure:
        found = (failure.risk.value, failure.message, failure.path)
        return FunctionProof(name, function.start, False, False, *found)
    return FunctionProof(name, function.start, not is_asserted, is_asserted)
