"""The probe engine: the command runs from translated code, which records from inside it."""

import os
import socket
import struct
from collections.abc import Sequence
from contextlib import ExitStack

from bento.running.events import Frame, Gap, Site, TraceWriter
from bento.running.tracers.channel import Handler, MessageKind, taking_words
from bento.running.tracers.holds import path_key
from bento.running.tracers.instructions import shape_of
from bento.running.tracers.maps import Region
from bento.running.tracers.modules import FrameRule
from bento.running.tracers.run import Run
from bento.running.tracers.session import Session
from bento.support.errors import BentoError
from bento.support.files import shipped

_QUESTION = struct.Struct("<10Q")
_SENDER = struct.Struct("<I")


class ProbeSession(Session):
    def __init__(self, run: Run, writer: TraceWriter) -> None:
        super().__init__(run, writer)
        self._frames: list[list[Frame]] = []
        self._descriptors: dict[int, int] = {}  # that each ring has sent, of a file that it maps

    def trace(self) -> None:
        with ExitStack() as stack:
            self._ours, theirs = map(stack.enter_context, socket.socketpair(type=socket.SOCK_DGRAM))
            self._ours.setblocking(False)
            probe = stack.enter_context(shipped("analysis/bento-probe").open("rb"))
            marks = [self.run.marks.theirs.fileno()] if self.run.marks else []
            descriptors = [probe.fileno(), theirs.fileno(), *marks]
            self.supervise(shipped("analysis/bento-collector"), descriptors)

    def handlers(self) -> dict[MessageKind, Handler]:
        return {
            **super().handlers(),
            MessageKind.REGION: self._name_region,
            MessageKind.FRAME: self._describe_frame,
            MessageKind.SITE: self._define_site,
            MessageKind.SHAPE: lambda body: shape_of(body[_QUESTION.size :]),
            MessageKind.HOLDS: lambda _: self.run.holds.encode() if self.run.holds else (),
            MessageKind.HOLD_PLAN: taking_words(self._plan_holds),
            MessageKind.ESCAPE: self._note_escape,
            MessageKind.REFUSAL: self._note_refusal,
        }

    def _name_region(self, body: bytes) -> Sequence[int]:
        start, end, protection, shared, offset, device, inode, has_file, pid, ring = (
            _QUESTION.unpack_from(body)
        )
        path = os.fsdecode(body[_QUESTION.size :]).removesuffix(" (deleted)")
        region = Region(start, end, protection, bool(shared), offset, (device, inode), path)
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
        site = Site(*first, tuple(callers))
        index = self.define_once(site)
        self._sites[index] = site
        return [index]

    def _plan_holds(self, site: int, is_store: int) -> Sequence[int]:
        assert self.run.holds is not None
        key = path_key(self._sites[site], self.module_paths)
        return self.run.holds.plan_for(key, bool(is_store)).encode()

    def _note_escape(self, path: bytes) -> None:
        message = f"{os.fsdecode(path)} was not traced: it is set-user-ID, unreadable or not x86-64"
        self.add_gap(Gap("exec", message))

    def _note_refusal(self, cause: bytes) -> None:
        self.refusal = f"cannot trace {self.run.command[0]}: {cause.decode()}; use --engine ptrace"
