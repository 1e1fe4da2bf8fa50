"""The probe engine: the command runs from translated code, which records from inside it."""

import os
import socket
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO

from bento.running.events import WITH_TWO_PATHS, Event, Frame, Gap, Kind, Mapping, Site, TraceWriter
from bento.running.tracers.channel import Handler, MessageKind
from bento.running.tracers.instructions import shape_of
from bento.running.tracers.maps import Region
from bento.running.tracers.modules import FrameRule
from bento.running.tracers.run import Run, UnrecordableStoresError
from bento.running.tracers.session import Session
from bento.support.errors import BentoError
from bento.support.files import shipped

_QUESTION = struct.Struct("<10Q")
_NOTE = struct.Struct("<8Q")
_SENDER = struct.Struct("<I")
_ADVICE = "use --engine ptrace"


class ProbeSession(Session):
    def __init__(self, run: Run, writer: TraceWriter) -> None:
        super().__init__(run, writer)
        self._frames: list[list[Frame]] = []
        self._descriptors: dict[int, int] = {}  # that each ring has sent, of a file that it maps
        self._refusal: str | None = None

    def trace(self) -> None:
        with ExitStack() as stack:
            self._ours, theirs = map(stack.enter_context, socket.socketpair(type=socket.SOCK_DGRAM))
            self._ours.setblocking(False)
            probe = stack.enter_context(shipped("analysis/bento-probe").open("rb"))
            output = self.run.stdout if self.run.server else None
            watched: IO[bytes] | int = probe if output is None else output
            kept = [
                probe.fileno(),
                theirs.fileno(),
                os.dup(watched if isinstance(watched, int) else watched.fileno()),
            ]
            stack.callback(os.close, kept[-1])
            settings = [self.run.detail, "all" in self.run.pm, *kept, self.run.server is not None]
            marks = [self.run.marks.theirs.fileno()] if self.run.marks else []
            self.supervise(shipped("analysis/bento-collector"), settings + marks, kept + marks)
        if self._refusal:
            error = UnrecordableStoresError if "io_uring" in self._refusal else BentoError
            raise error(f"cannot trace {self.run.command[0]}: {self._refusal}")

    def handlers(self) -> dict[MessageKind, Handler]:
        return {
            **super().handlers(),
            MessageKind.REGION: self._name_region,
            MessageKind.FRAME: self._describe_frame,
            MessageKind.SITE: self._define_site,
            MessageKind.SHAPE: lambda body: shape_of(body[_QUESTION.size :]),
            MessageKind.PAYLOAD: self.writer.add_payload,
            MessageKind.FILE: self._note_file,
            MessageKind.ESCAPE: self._note_escape,
            MessageKind.REFUSAL: self._note_refusal,
        }

    def _name_region(self, body: bytes) -> Sequence[int]:
        start, end, protection, shared, offset, device, inode, has_file, pid, ring = (
            _QUESTION.unpack_from(body)
        )
        path = os.fsdecode(body[_QUESTION.size :]).removesuffix(" (deleted)")
        region = Region(start, end, protection, bool(shared), offset, (str(device), inode), path)
        index, mapping = self.describe_area(pid, region)
        descriptor = self._take_descriptor(ring) if has_file else None
        if descriptor is not None and mapping.pm:
            self.pools.adopt(index, descriptor)
        elif descriptor is not None:
            os.close(descriptor)
        return index, mapping.pm

    def _take_descriptor(self, ring: int) -> int | None:
        while ring not in self._descriptors:
            try:
                sender, descriptors, _, _ = socket.recv_fds(self._ours, _SENDER.size, 1)
            except BlockingIOError:
                return None
            if not descriptors:
                raise BentoError("the command maps more files than bento may open: raise ulimit -n")
            os.set_inheritable(descriptors[0], False)
            self._descriptors[_SENDER.unpack(sender)[0]] = descriptors[0]
        return self._descriptors.pop(ring)

    def _describe_frame(self, body: bytes) -> Sequence[int]:
        pc, is_caller, base = _QUESTION.unpack_from(body)[:3]
        path = os.fsdecode(body[_QUESTION.size :])
        binary = self.binary(path) if path.startswith("/") else None
        frames, rule = [] if is_caller else [Frame(0, pc)], FrameRule()
        if binary is not None:
            frames, rule = binary.frames_at(pc - binary.bias_at(base), bool(is_caller))
        self._frames.append(frames)
        return len(self._frames) - 1, *rule

    def _define_site(self, body: bytes) -> Sequence[int]:
        first, *callers = (
            frame for number in memoryview(body).cast("I") for frame in self._frames[number]
        )
        return [self.define_once(Site(*first, tuple(callers)))]

    def _note_file(self, body: bytes) -> None:
        kind, thread, site, offset, size, synced, *file = _NOTE.unpack_from(body)
        path, _, rest = body[_NOTE.size :].partition(b"\0")
        event = Event(Kind(kind), thread, site, offset=offset, data=rest[:size])
        if (stores := self.pools.effects(tuple(file), event._replace(size=synced))) is not None:
            for each in stores:
                self.writer.add(each)
        elif path:
            if kind in WITH_TWO_PATHS:
                event = event._replace(offset=self._file_named(event.data), data=b"")
            self.writer.add(event._replace(mapping=self._file_named(path)))

    def _file_named(self, path: bytes) -> int:
        return self.define_once(Mapping(self.usual_path(os.fsdecode(path)), pm=False, shared=False))

    def _note_escape(self, path: bytes) -> None:
        message = f"{os.fsdecode(path)} was not traced: it is set-user-ID, unreadable or not x86-64"
        self.add_gap(Gap("exec", message))

    def _note_refusal(self, cause: bytes) -> None:
        text = cause.decode()
        self._refusal = text if "io_uring" in text else f"{text}; {_ADVICE}"
