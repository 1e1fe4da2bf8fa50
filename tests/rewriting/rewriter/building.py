"""Builds test programs from assembly, and patches them."""

from pathlib import Path

import bento
from tests.tools import compile_program

PROGRAMS = Path(__file__).parent / "programs"
ALONE = ("single-threaded",)
LINE_ORDER = ("single-threaded", "line-order")
ASSUMPTIONS = {"threads": (), "alone": ALONE, "line-order": LINE_ORDER}


def function(name, body):
    """A function in Intel syntax. `;` separates instructions."""
    return (
        f".text\n.p2align 4\n.type {name}, @function\n{name}:\n.cfi_startproc\n"
        f"{body}\n.cfi_endproc\n.size {name}, . - {name}\n"
    )


def case(name, body):
    """A function that the stepper calls; programs/stepper.h names its arguments."""
    return function(name, body) + (
        f'.section .rodata\n.Lname_{name}: .asciz "{name}"\n'
        f'.section cases, "aw"\n.p2align 3\n.quad .Lname_{name}, {name}\n'
    )


def assembly_file(path, text):
    path.write_text(f'.intel_syntax noprefix\n{text}\n.section .note.GNU-stack, "", @progbits\n')
    return path


def stepped_program(output, *arguments, compiler="gcc"):
    return compile_program(output, "-O1", PROGRAMS / "stepper.c", *arguments, compiler=compiler)


def stepped_assembly(output, text, *flags):
    return stepped_program(output, assembly_file(output.with_suffix(".s"), text), *flags)


def patched(binary, backend="native", **options):
    """Returns the patched file, which is beside the original, and the result. Unless told
    otherwise it converts every flush, so that what runs does not depend on the host."""
    options.setdefault("cpu", "intel")
    name = "-".join(
        [binary.name, backend, options.get("rules", "safe"), *options.get("assume", ())]
    )
    output = binary.with_name(name)
    return output, bento.patch(binary, output, backend=backend, **options)


def sites_of(result, *kinds):
    return [site for site in result.sites if site.kind in kinds]


def unconverted(result):
    sites = sites_of(result, "clflush", "clflushopt")
    return [site for site in sites if site.action not in ("rewritten", "removed")]


def unconverted_but_pinned(result):
    """A function with a computed goto stays where it is."""
    return [site for site in unconverted(result) if "stays where it is" not in site.reason]
