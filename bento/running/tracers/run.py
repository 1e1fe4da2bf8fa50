"""A launch, and how closely to watch it."""

from collections.abc import Sequence
from dataclasses import dataclass

from bento.running.events import Detail
from bento.running.launch import Launch
from bento.support.errors import BentoError
from bento.support.files import StrPath


@dataclass(frozen=True)
class Run(Launch):
    engine: str = "probe"
    pm: Sequence[str] = ()  # globs, or "all"; with none, every writable shared file mapping
    detail: Detail = Detail.FLUSHES
    aslr: bool = True
    calls: Sequence[tuple[StrPath, int]] = ()  # for ptrace: functions to follow, as (file, address)


class UnrecordableStoresError(BentoError):
    """The run could have been traced without its stores."""
