"""Rewrite x86-64 binaries so that they persist faster. The API is described in docs/python.md."""

from importlib import import_module
from typing import Any

from bento.support.errors import BentoError
from bento.support.version import __version__

# Loaded on first use, so that one command does not pay for the imports of all the others.
_HOMES = {
    "Server": "bento.running.launch",
    "trace": "bento.surface.commands.trace",
    "scan": "bento.surface.commands.scan",
    "patch": "bento.surface.commands.patch",
    "explain": "bento.surface.commands.explain",
    "doctor": "bento.surface.commands.doctor",
    "tune": "bento.surface.commands.tune",
    "crashtest": "bento.surface.commands.crashtest",
    "races": "bento.surface.commands.races",
    "repair": "bento.surface.commands.repair",
    "window": "bento.surface.commands.window",
    "minimize": "bento.surface.commands.minimize",
    "report": "bento.surface.commands.report",
    "verify": "bento.surface.commands.verify",
    "check": "bento.surface.commands.check",
}

__all__ = ["BentoError", "__version__"]
__all__.extend(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bento' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
