"""What limits the worth of a verdict: warnings, and notes on what was not tested."""

import os
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from bento.judging.crash.judges.comparing import quoted
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.recording.run import Recording
from bento.running.events import Kind
from bento.support.text import counted

_CUTS = 4


def warnings_of(oracle: Oracle) -> Iterator[str]:
    recording, exchange = oracle.recording, oracle.recording.exchange
    for gap in recording.trace.gaps:
        message = gap.message
        for path, alias in recording.aliases.items():
            message = message.replace(path, alias)
        yield message
    for path in recording.stale_files:
        yield (
            f"the images lack the changes to {path}, which bento could not record: if it is "
            "mapped, name it with --pm"
        )
    last = recording.writes[-1].step if recording.writes else recording.files.steps[-1]
    is_late = not recording.output_before(last)
    if exchange.output and is_late and not exchange.request_steps:
        yield (
            f"all output came after the last {'PM store' if recording.writes else 'change'}: if it "
            "acknowledges earlier operations, "
            "flush it after each, or the checker cannot hold the program to it"
        )
    if oracle.unrepeatable:
        yield (
            f"{counted(oracle.unrepeatable, 'image')} failed once and passed when run again, "
            "which counts as no bug: the program or the machine does not always do the same"
        )


def notes_of(oracle: Oracle) -> Iterator[str]:
    recording = oracle.recording
    for function in dict.fromkeys(recording.excused.values()):
        yield (
            f"a crash inside {function} leaves a pool that PMDK cannot open, and must be removed; "
            "such crashes count as no bug"
        )
    if existing := [os.path.basename(path) for path in recording.existing_pools]:
        yield f"creation was not tested for what existed before the run: {', '.join(existing)}"
    if recording.files.changes and recording.file_system is None:
        yield "--keep-unsynced: no crash lost a change to an ordinary file, so no sync was tested"
    if oracle.observer and oracle.observer.sees_no_change:
        yield "the observer sees the same before and after the run, so a lost update cannot show"
    if _is_blind(oracle):
        yield (
            "no answer on standard output depends on what earlier lines stored, so only a restart "
            "that fails can show a bug: end the script with lines that print the data"
        )
    if not oracle.checker and (line := _line_before_persisting(recording)):
        yield (
            f"the program prints {quoted(line)} before it has persisted, which counts as progress: "
            'if it is an answer, persist first, or hold the program to it by printing "ok"'
        )
    if oracle.restarts and (failing := oracle.restarts.failing_references):
        yield (
            f"restarted at line {min(failing):,} of the script, {failing[min(failing)]}, also with "
            "no crash; images that fail alike count as no bug"
        )


def _line_before_persisting(recording: Recording) -> bytes | None:
    if not (endings := recording.exchange.other_endings):
        return None
    barriers = recording.barriers
    syncs = np.array([sync.event.step for sync in recording.files.syncs], np.int64)
    steps = np.union1d(barriers.step[barriers.kind != Kind.LOCKED.value], syncs)
    for later, line in endings:
        if steps.searchsorted(later.start) < steps.searchsorted(later.stop):
            return line
    return None


def _is_blind(oracle: Oracle) -> bool:
    if not oracle.restarts or oracle.checker or oracle.observer or oracle.is_frozen:
        return False
    recording = oracle.recording
    changes = map(recording.changes_before, recording.exchange.handover_steps)
    cuts = [line for line, (before, after) in enumerate(pairwise(changes), 1) if after > before]
    return not oracle.restarts.shows_data([*cuts[-1:], *cuts[:: len(cuts) // _CUTS + 1]])
