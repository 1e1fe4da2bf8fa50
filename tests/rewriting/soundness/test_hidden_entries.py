"""A jump that no analysis can see may land on any instruction past a function's first five bytes.

The target's distance comes from the command line, so neither file holds it. The random functions
are valid from every instruction on: rbx, r12, rdi and rsi always point into the pool, r14 counts
down, and r15 is a table's index.
"""

import random

import pytest

from tests.rewriting.rewriter.building import ASSUMPTIONS, case, function
from tests.rewriting.soundness import checking
from tests.rewriting.soundness.changed_bytes import JUMP, code_symbols, instructions

FUNCTIONS = 12
RANGE_LOOP = "lea rsi, [rdi+130]; and rdi, -64; 1: clflush [rdi]; add rdi, 64; cmp rdi, rsi; jb 1b"
HELPERS = {
    "flush": "mov rax, rdi; add r9, 1; clflush [rdi]; ret",
    "persist": f"mfence; {RANGE_LOOP}; mfence; ret",
    "nested": "push r9; call flush; pop r9; mfence; jmp flush",
}

# Bits 8 to 15 of the input are the words on the stack, bits 16 to 31 the distance, and the rest
# decide branches.
ENTER = """
    push rbx; push r12; push r14; push r15
    call 1f
    pop r15; pop r14; pop r12; pop rbx
    lea rax, [r8+r9*2]; ret
1:  mov r8, rsi; mov r10, rsi; shr r10, 32; mov r14d, 2; xor r15d, r15d
    mov ecx, esi; movzx ecx, ch; jrcxz 3f
2:  push rdi; loop 2b
3:  shr esi, 16; lea r11, [rip+anchor]; add r11, rsi
    mov rbx, rdi; mov r12, rdi; and r12, -64; lea rsi, [rdi+100]; test r10b, 3
    jmp r11
"""


class _Subject:
    def __init__(self, name, rng, has_tables):
        self.name, self.rng, self.has_tables = name, rng, has_tables
        self.labels = 0

    def label(self):
        self.labels += 1
        return f".L{self.name}_{self.labels}"

    def address(self):
        return f"{self.rng.choice(['rbx', 'r12'])}+{self.rng.choice([0, 0, 8, 64, 256])}"

    def simple(self):
        at, other = self.address(), self.address()
        return self.rng.choice(
            [
                f"mov [{at}], r8; clflush [{at}]",
                f"mov [{at}], r8; mov [{other}], r9; clflush [{at}]; clflush [{other}]; mfence",
                f"mfence; clflush [{at}]; clflush [{other}]; mfence; add r9, [{at}]",
                f"movnti [{at}], r8; clflushopt [{other}]; sfence; sfence",
                f"cmp r8, r9; clflush [{at}]; mfence; adc r9, 1",
                f"lea rdi, [{at}]; {RANGE_LOOP}",
                f"lea rdi, [{at}]; call {self.rng.choice(list(HELPERS))}",
                f"mov [rsp], r8; clflush [{at}]; add r9, [rsp]",
            ]
        )

    def statement(self):
        one, other = self.simple(), self.simple()
        label, table, end = self.label(), self.label(), self.label()
        shapes = [one, one, f"ror r10, 1; jc {label}; {one}; {label}: {other}"]
        shapes.append(f"mov r14d, 2; {label}: {one}; dec r14d; jg {label}")
        if self.has_tables:
            shapes.append(
                f"inc r15d; and r15d, 1; jmp [{table}+r15*8]; {label}: {one}; {end}: {other}\n"
                f".pushsection .rodata; .p2align 3; {table}: .quad {label}, {end}; .popsection"
            )
        return self.rng.choice(shapes)

    def text(self):
        # The last start leaves no room for a jump, because a branch leads to its third byte.
        start = self.rng.choice(["", "", "endbr64", "pause; 9: dec r14d; jg 9b; mov eax, 1"])
        body = [self.statement() for _ in range(self.rng.randint(2, 4))]
        frame = ["push r13; .cfi_adjust_cfa_offset 8", *body, "pop r13; .cfi_adjust_cfa_offset -8"]
        end = self.rng.choice(["ret", "ret", "jmp persist"])
        return function(self.name, "\n".join([start, *frame, end]))


def _entries(program, names):
    """Yields (is the function's start, distance from the anchor, words on the stack)."""
    symbols = code_symbols(program)
    for name in names:
        code, words = instructions(program, symbols[name]), 0
        first = code[str(code[0]) == "endbr64"].ip
        for instruction in code:
            if instruction is code[0] or instruction.ip >= first + JUMP.size:
                yield instruction is code[0], instruction.ip - symbols["anchor"].start, words
            if not instruction.is_call_near:
                words -= instruction.stack_pointer_increment // 8


@pytest.mark.parametrize(
    ("seed", "placement", "assumption"),
    [(0, "-pie", "threads"), (1, "-no-pie", "threads"), (2, "-no-pie", "line-order")],
)
def test_entering_at_every_instruction(tmp_path, stepper, seed, placement, assumption):
    rng = random.Random(seed)
    subjects = [_Subject(f"subject{n}", rng, placement == "-no-pie") for n in range(FUNCTIONS)]
    parts = [case("enter", ENTER), function("anchor", "ret")]
    parts += [function(name, body) for name, body in HELPERS.items()]
    parts += [subject.text() for subject in subjects]
    program = checking.build_assembly(tmp_path, "\n".join(parts), stepper, placement)

    inputs = {
        rng.getrandbits(32) << 32 | distance << 16 | words << 8 | rng.getrandbits(8): is_start
        for is_start, distance, words in _entries(program, [*HELPERS, *(s.name for s in subjects)])
    }
    assert len(inputs) > 15 * FUNCTIONS
    assume = ASSUMPTIONS[assumption]
    _, before, after = checking.check_by_stepping(program, list(inputs), assume=assume)

    # The functions were patched: entered at their start, they run new code.
    def flushes_from_the_start(executions):
        return sum(
            executions["enter", value].counts["clflush"] for value in inputs if inputs[value]
        )

    assert flushes_from_the_start(after) < flushes_from_the_start(before) / 2
