"""Starting a command: its private view of the files, swapped builds, and a server's client."""

from bento.running.launch.description import Launch, Pins, Server
from bento.running.launch.process import (
    Ending,
    IdleError,
    PinNoticedError,
    Process,
    Tracer,
    processes_holding,
)
from bento.running.launch.repeating import Repeater
from bento.running.launch.serving import ServingError, run, start
from bento.running.launch.swapping import command_for, is_library, swapped
from bento.running.launch.view import View

__all__ = [
    "Ending",
    "IdleError",
    "Launch",
    "PinNoticedError",
    "Pins",
    "Process",
    "Repeater",
    "Server",
    "ServingError",
    "Tracer",
    "View",
    "command_for",
    "is_library",
    "processes_holding",
    "run",
    "start",
    "swapped",
]
