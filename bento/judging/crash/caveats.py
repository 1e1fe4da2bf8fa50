"""What limits the worth of a verdict: warnings, and notes on what was not tested."""

import os
from collections.abc import Iterator

from bento.judging.crash.judges.oracle import Oracle
from bento.support.text import counted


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
    is_late = not recording.output_before(recording.writes[-1].step)
    if exchange.output and is_late and not exchange.request_steps:
        yield (
            "all output came after the last PM store: if it acknowledges earlier operations, "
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
    if oracle.restarts and (failing := oracle.restarts.failing_references):
        yield (
            f"restarted at line {min(failing):,} of the script, {failing[min(failing)]}, also with "
            "no crash; images that fail alike count as no bug"
        )
