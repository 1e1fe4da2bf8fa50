"""One table of system calls. The native parts get theirs from it, through analysis/syscalls."""

from bento.running.syscalls.table import Effect, Role, Syscall, Trait, calls_with, syscalls

__all__ = ["Effect", "Role", "Syscall", "Trait", "calls_with", "syscalls"]
