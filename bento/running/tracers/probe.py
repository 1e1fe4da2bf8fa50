"""The probe engine: runs copies that call a recorder before each flush and fence."""

import os
import re
from pathlib import Path

from bento.binary.elf import Image, load_image, resolve_libraries
from bento.running.events import Gap, TraceWriter
from bento.running.tracers import copies
from bento.running.tracers.arena import ArenaSession, parse_call
from bento.running.tracers.channel import Handler, Request
from bento.running.tracers.maps import Region
from bento.running.tracers.run import Launch, Run
from bento.running.tracers.syscalls import Number
from bento.support.errors import BentoError

_ADVICE = "use --engine ptrace"


class ProbeSession(ArenaSession):
    def __init__(self, run: Run, writer: TraceWriter) -> None:
        super().__init__(run, writer)
        self._originals: dict[str, str] = {}
        self._siteless: set[str] = set()
        self._opened: dict[int, set[str]] = {}  # by each process, and not yet seen in its map

    def prepare(self, folder: Path, arena: int) -> Launch:
        path, arguments, environment = self.launch
        program = Path(path).resolve()
        try:
            image = load_image(program)
        except BentoError as error:
            raise BentoError(f"{error}, or {_ADVICE}") from error
        copy = copies.mirror(program, folder / "program")
        if self._copy(image, copy, arena):
            path = str(copy)
        if image.interpreter:
            environment = self._copy_libraries(image, folder / "libraries", arena)
        return Launch(path, arguments, environment)

    def _copy_libraries(self, image: Image, folder: Path, arena: int) -> dict[str, str]:
        environment = dict(self.launch.environment)
        libraries = resolve_libraries(image, environment)
        folder.mkdir()
        preloads = re.findall(r"[^: ]+", environment.get("LD_PRELOAD", ""))
        for index, name in enumerate(preloads):
            if "/" in name and os.path.isfile(name):
                libraries = {name: load_image(name), **libraries}
                preloads[index] = str(folder / os.path.basename(name))
        for name, library in libraries.items():
            copy = folder / os.path.basename(name)
            is_loader = copy.name == os.path.basename(image.interpreter or "")
            if library is None or is_loader or copy.exists():
                continue
            # A link, because a copy's own $ORIGIN no longer leads to the libraries that it needs.
            if not self._copy(library, copy, arena):
                copy.symlink_to(library.path.resolve())
        if preloads:
            environment["LD_PRELOAD"] = ":".join(preloads)
        search = [str(folder), environment.get("LD_LIBRARY_PATH", "")]
        return {**environment, "LD_LIBRARY_PATH": ":".join(filter(None, search))}

    def _copy(self, image: Image, copy: Path, arena: int) -> bool:
        if image.overlays:
            raise BentoError(f"{image.path}: probes cannot be added to e9patch's output; {_ADVICE}")
        try:
            for gap in copies.write_copy(self.add_binary(image), copy, arena):
                self.add_gap(gap)
        except BentoError as error:
            raise BentoError(f"{error}; {_ADVICE}") from error

        if copy.exists():
            self._originals[str(copy)] = os.path.realpath(image.path)
        else:
            self._siteless.add(os.path.realpath(image.path))
        return copy.exists()

    def handlers(self) -> dict[Request, Handler]:
        return {**super().handlers(), Request.DLOPEN: self._notice_dlopen}

    def original_of(self, path: str) -> str:
        return self._originals.get(path, path)

    def notice_code(self, region: Region) -> None:
        if region.path in self._originals or region.path in self._siteless:
            return
        super().notice_code(region)
        binary = self.binary(region.path) if region.is_file else None
        if binary and (binary.traced or binary.program.undecoded):
            message = f"{region.path} was loaded at run time (dlopen or exec), and was not traced"
            self.add_gap(Gap("dlopen", f"{message}; {_ADVICE}"))

    def notice_syscall(self, pid: int, number: int, path: str) -> None:
        if number in (Number.EXIT_GROUP, Number.EXECVE):
            self._opened.pop(pid, None)
        super().notice_syscall(pid, number, path)

    def _notice_dlopen(self, body: bytes) -> None:
        pid, _, name = parse_call(body)
        if name:
            self._opened.setdefault(pid, set()).add(name)

    def conclude(self) -> None:
        # A process that was killed gave no last look at what it had loaded.
        for pid, names in self._opened.items():
            seen = {os.path.basename(region.path) for region in self.regions.get(pid, ())}
            for name in sorted(names):
                if not any(other.startswith(os.path.basename(name)) for other in seen):
                    self.add_gap(Gap("dlopen", f"the dlopen of {name} was not traced; {_ADVICE}"))
        super().conclude()
