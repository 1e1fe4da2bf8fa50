"""Constants among instructions are neither rewritten nor taken for padding."""

import pytest

from tests.rewriting.rewriter.building import assembly_file, function, patched
from tests.tools import compile_program, run

# Each returns 0 if its constant is intact.
BODIES = {
    "constant_that_looks_like_padding": (
        "mov eax, [rip+9f]; sub eax, 0xcccccccc; clflush [rsp]; ret; 9: .fill 16, 1, 0xcc"
    ),
    "table_beside_a_tail_call": (
        "lea rdi, [rip+9f]; clflush [rsp]; mov rax, [rip+checker]; jmp rax; 9: .long 0xc338ae0f, 0"
    ),
    "data_after_a_call": ("clflush [rsp]; nop; call 1f; .long 0xc338ae0f; 1: pop rdi; jmp check"),
}
CHECKER = (
    function("check", "mov eax, [rdi]; sub eax, 0xc338ae0f; ret") + ".data\nchecker: .quad check\n"
)
MAIN = ".globl main\n" + function("main", "call work; test eax, eax; setne al; movzx eax, al; ret")


@pytest.mark.parametrize("name", BODIES)
def test_the_constant_is_intact(tmp_path, name):
    source = assembly_file(tmp_path / "data.s", function("work", BODIES[name]) + MAIN + CHECKER)
    program = compile_program(tmp_path / "data", source)
    output, result = patched(program)
    run(program)
    run(output)
    assert [site.action for site in result.sites] == ["rewritten"]
