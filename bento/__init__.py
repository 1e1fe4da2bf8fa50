"""Rewrite x86-64 binaries so that they persist faster. The API is described in docs/python.md."""

from importlib import import_module
from typing import Any

from bento.support.errors import BentoError
from bento.support.version import __version__

# Loaded on first use, so that one command does not pay for the imports of all the others.
_HOMES = {
    "trace": "bento.commands.trace",
    "scan": "bento.commands.scan",
    "patch": "bento.commands.patch",
    "explain": "bento.commands.explain",
    "doctor": "bento.commands.doctor",
    "tune": "bento.commands.tune",
    "crashtest": "bento.commands.crashtest",
    "minimize": "bento.commands.minimize",
    "report": "bento.commands.report",
    "verify": "bento.commands.verify",
    "check": "bento.commands.check",
}

__all__ = ["BentoError", "__version__"]
__all__.extend(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bento' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
