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
from bento.judging.proof.files import MismatchError, start_up, stray_changes
from bento.judging.proof.functions import DETOUR_SIZE, FunctionProver
from bento.judging.proof.results import FunctionProof, Proof, Unproved
from bento.support.assumptions import (
    Assumption,
    names_of,
)
from bento.support.files import StrPath
from bento.support.memory import collector_paused


def prove(original: StrPath, patched: StrPath, assume: Collection[Assumption] = ()) -> Proof:
    """`assume` adds to the assumptions that the record names."""
    old, new = load_image(original), load_image(patched)
    proof = Proof(str(original), str(patched))
    if filecmp.cmp(original, patched, shallow=False):
        return proof
    record, earlier = read_record(new), read_record(old)
    try:
        if record is None:
            raise MismatchError("it has no record of a patch")
        proof.assume = record.assume = sorted({*record.assume, *names_of(assume)})
        proof.cause = _why_not_provable(record, earlier)
        if proof.cause is None:
            with collector_paused():
                _prove(old, new, record, earlier, proof)
    except MismatchError as mismatch:
        proof.cause = f"it is not bento's output for {original}: {mismatch}"
    proof.cause = proof.cause and f"{patched}: {proof.cause}"
    return proof


def _why_not_provable(record: Record, earlier: Record | None) -> str | None:
    if record.format < 2:
        return "an older bento patched it, in a way that cannot be proved; patch the original again"
    if record.backend != "native":
        return "e9patch's output cannot be proved; use the native back end"
    if record.extra.get("minimized") != (earlier and earlier.extra.get("minimized")):
        return "minimize removed flushes on the evidence of crash tests: it is asserted, not proved"
    return None


def _prove(old: Image, new: Image, record: Record, earlier: Record | None, proof: Proof) -> None:
    identity = (earlier and earlier.original_build_id) or build_id(old)
    if record.original_build_id != identity:
        raise MismatchError("its record names another build ID")
    known = earlier.functions if earlier else []
    functions = [function for function in record.functions if function not in known]
    detours = {
        detour + n
        for function in functions
        for detour in function.detours
        for n in range(DETOUR_SIZE)
    }
    if stray := stray_changes(old, new, detours):
        proof.faults.append(f"the original's code has changed at {stray[0]:#x}")
    hook = start_up(old, new)
    if hook is None:
        proof.faults.append("its start-up code is not bento's, or does not go on to the original's")
        return
    redirects = record.extra.get("redirects")
    entries = redirects if isinstance(redirects, list) else []
    asserted = [entry.get("address") for entry in entries if isinstance(entry, dict)]
    prover = FunctionProver(old, new, record, hook)
    proof.functions = [_judge(prover, each, each.start in asserted) for each in functions]
    proof.trusted = sorted(prover.trusted)
    if not proof.unproved:
        proof.faults += (
            f"{name} may run without its flushes" for name in prover.unguarded_deep_flushes
        )
    if any(function.asserted for function in proof.functions):
        proof.cause = "what --redirect replaces is asserted, not proved"


def _judge(prover: FunctionProver, function: PatchedFunction, is_asserted: bool) -> FunctionProof:
    name = demangle(function.name)
    try:
        prover.prove(function, is_asserted=is_asserted)
    except Unproved as failure:
        found = (failure.risk.value, failure.message, failure.path)
        return FunctionProof(name, function.start, False, False, *found)
    return FunctionProof(name, function.start, not is_asserted, is_asserted)
