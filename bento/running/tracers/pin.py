"""The Pin engine: builds analysis/pin against the user's kit, and runs the command under it."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

from bento.running.events import FLUSHES, LINE, Event, Flag, Kind, Thread
from bento.running.launch import run
from bento.running.tracers.maps import parse_region
from bento.running.tracers.session import MAX_CALLERS, Session
from bento.support.errors import BentoError
from bento.support.files import shipped
from bento.support.scratch import scratch_folder


def pin_root() -> Path:
    root = os.environ.get("PIN_ROOT")
    if not root:
        raise BentoError("the pin engine needs PIN_ROOT: set it to an Intel Pin kit's folder")
    if not Path(root, "source/tools/Config/makefile.config").is_file():
        raise BentoError(f"PIN_ROOT is {root}, which is not an Intel Pin kit")
    return Path(root).resolve()


def build_tool(folder: Path, target: str = "bento_pin.so") -> Path:
    """With the kit's own make rules, since its flags change from release to release."""
    (folder / "analysis").symlink_to(shipped("analysis/pin").parent)
    command = ["make", "-f", "analysis/pin/Makefile", f"PIN_ROOT={pin_root()}", target]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    except FileNotFoundError as error:
        raise BentoError("building the Pin tool needs make and g++") from error
    if done.returncode:
        lines = done.stderr.splitlines() or ["make failed"]
        cause = next((line for line in lines if "error" in line or "cannot" in line), lines[-1])
        raise BentoError(f"the Pin tool did not build: {cause}")
    return folder / target


class PinSession(Session):
    """The tool writes a line of text for each event, which is read when the command has ended."""

    def trace(self) -> None:
        with scratch_folder() as folder:
            program, arguments, _ = self.run.resolve()
            tool, log = build_tool(folder), folder / "log"
            command = [
                f"{pin_root()}/pin",
                "-follow_execv",
                "-t",
                str(tool),
                "-log",
                str(log),
                "--",
                program,
                *arguments[1:],
            ]
            self.finish(run(replace(self.run, command=command, executable=None)))
            for part in sorted(folder.glob("log.*")):
                self.read_log(part)

    def read_log(self, path: Path) -> None:
        """One process's, whose id ends the file's name."""
        pid, threads, hashes = int(path.suffix[1:]), dict[int, int](), dict[object, int]()
        with path.open(errors="surrogateescape") as lines:
            for line in lines:
                tag, _, rest = line.rstrip("\n").partition(" ")
                if tag == "maps":
                    self.regions[pid] = []
                elif tag == "map":
                    self.regions[pid].append(parse_region(rest))
                elif line.endswith("\n"):
                    tid, kind, flags, address, content, *path_ = (int(n, 16) for n in rest.split())
                    if tid not in threads:
                        threads[tid] = self.writer.define(Thread(pid, tid))
                    event = Event(
                        Kind(kind), threads[tid], self._site(pid, path_), flags=Flag(flags)
                    )
                    if event.kind in FLUSHES:
                        event = self._located(pid, event, address)
                        place = event.mapping, event.offset // LINE
                        event = event._replace(flags=Flag(hashes.get(place) == content))
                        hashes[place] = content
                    self.writer.add(event)

    def _site(self, pid: int, path: list[int]) -> int:
        site = 0
        for pc in path[: MAX_CALLERS + 1]:
            site = self.extend_path(pid, site, pc)[0]
        return site

    def _located(self, pid: int, event: Event, address: int) -> Event:
        region = self.region_at(pid, address)
        if region is None:
            return event._replace(offset=address)
        index, mapping = self.describe_area(pid, region)
        origin = region.start - region.offset if mapping.shared else 0
        return event._replace(mapping=index, offset=address - origin)
