"""Writes the table of system calls as C: generate.py TABLE.PY FOLDER."""

import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_NOTICE = "/* Generated from bento/running/syscalls. Do not edit. */"


def names(table: dict[str, Any]) -> Iterator[str]:
    calls = table["syscalls"]().values()
    for kind in ("Effect", "Role", "Trait", "Extent"):
        members = (f"{kind.upper()}_{member.name} = {member.value}" for member in table[kind])
        yield f"enum syscall_{kind.lower()} {{ {', '.join(members)} }};"
    yield f"enum {{ EFFECTS = {len(table['Effect'])}, ROLES = {len(table['Role'])} }};"
    yield f"enum {{ SYSCALLS = {max(call.number for call in calls) + 1} }};"
    yield f"enum {{ MAX_OUTPUTS = {max(len(call.outputs) for call in calls)} }};"
    yield f"enum {{ MAX_SYSCALL_NAME = {max(len(call.name) for call in calls) + 1} }};"
    for call in calls:
        yield f"#ifndef SYS_{call.name}\n#define SYS_{call.name} {call.number}\n#endif"


def rows(table: dict[str, Any]) -> Iterator[str]:
    requests: list[int] = []
    yield '#include "syscall_table.h"'
    yield "const struct syscall syscall_table[SYSCALLS + 1] = {"
    for call in table["syscalls"]().values():
        places = [f"[ROLE_{role.name}] = {index + 1}" for role, index in call.roles.items()]
        outputs = []
        for argument, extent, unit, chosen in call.outputs:
            fields = argument, f"EXTENT_{extent.name}", unit, len(requests), len(chosen)
            outputs.append(_braced(fields))
            requests += chosen
        head = f'"{call.name}", EFFECT_{call.effect.name}, {int(call.traits)}, {call.request_mask}u'
        row = head, _braced(places or [0]), _braced(outputs or ["{0}"])
        yield f"[{call.number}] = {_braced(row)},"
    yield "};"
    yield f"const uint32_t syscall_requests[] = {_braced(requests)};"


def _braced(items: Any) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


if __name__ == "__main__":
    module = runpy.run_path(sys.argv[1])
    for name, lines in (("syscall_names.h", names(module)), ("syscall_table.c", rows(module))):
        Path(sys.argv[2], name).write_text("\n".join([_NOTICE, *lines, ""]))
