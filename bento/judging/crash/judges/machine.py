"""Telling a failure that the machine caused from one that the image did."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL

from bento.running.launch import Launch
from bento.running.tracers import Run, record
from bento.support.errors import BentoError
from bento.support.scratch import free_bytes, scratch_folder

# With this much room beyond a few copies of the pools, no recovery has run out.
_AMPLE_BYTES = 4 << 30
_COPIES = 4


def is_room_scarce(folder: Path, pool_bytes: int) -> bool:
    return free_bytes(folder) < _AMPLE_BYTES + _COPIES * pool_bytes


def require_no_lack_of_room(launch: Launch, folder: Path) -> None:
    """Run it under the probe. A program that finds the disk full may well tidy up before it
    exits, and then only its system calls show the cause."""
    run = replace(Run(**vars(launch)), stdout=DEVNULL, stderr=DEVNULL, grace=0)
    gaps = []
    with scratch_folder(folder) as own, suppress(BentoError):
        gaps = record(run, own / "trace").gaps
    if any(gap.kind == "space" for gap in gaps):
        raise BentoError(
            f"{launch.command[0]} ran out of space on an image in {folder.parent}, which holds "
            "bento's temporary files: make room there, or set TMPDIR to a folder with room"
        )
