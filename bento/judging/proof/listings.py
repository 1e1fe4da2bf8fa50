"""Compares new code with a listing, instruction by instruction."""

from collections.abc import Iterable

from bento.judging.proof.instructions import Code, ControlFlow

REGISTERS = [*"rax rcx rdx rbx rsp rbp rsi rdi".split(), *(f"r{n}" for n in range(8, 16))]
LOW_HALVES = [*"eax ecx edx ebx esp ebp esi edi".split(), *(f"r{n}d" for n in range(8, 16))]
# As the decoder prints it.
LINE_MASK = "0FFFFFFFFFFFFFFC0h"


def end_of_listing(code: Code, address: int, listing: Iterable[str]) -> int | None:
    """Where the listed code ends, if it stands at `address`.

    `name:` is a label, `jcc @name` a branch to one, and `a | b` a choice of two instructions.
    """
    labels, branches = {}, []
    for line in listing:
        instruction = code[address]
        mnemonic, is_branch, label = line.partition(" @")
        if line.endswith(":"):
            labels[line[:-1]] = address
            continue
        if is_branch and instruction.flow is ControlFlow.BRANCH:
            branches.append((label, address + instruction.distance))
            if instruction.text(address).split()[0] != mnemonic:
                return None
        elif instruction.text(address) not in line.split(" | "):
            return None
        address += instruction.length
    return address if all(labels[label] == target for label, target in branches) else None
