"""The audit stops a back end that writes anything but the plan."""

import pytest

import bento
from bento.rewriting.backends import encoding, native
from tests.rewriting.rewriter.building import assembly_file, function
from tests.tools import compile_program

BODY = (
    "push rbx; mov rbx, rsi; 1: clflush [rbx]; add rbx, 8; dec edi; jg 1b; mfence; "
    "mov eax, [rip+main]; pop rbx; ret"
)
FAULTS = {
    "a lost fence": (encoding, "_SFENCE", b"\x0f\x1f\x00"),
    "a weaker fence": (encoding, "_SFENCE", b"\x0f\xae\xe8"),
    "a flush of another line": (encoding, "_CLWB_RCX", b"\x66\x0f\xae\x33"),
    "a jump to the wrong place": (
        native,
        "jump",
        lambda source, target, jump=native.jump: jump(source, target + 3),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_back_end_writes_nothing(tmp_path, monkeypatch, fault):
    source = assembly_file(tmp_path / "loop.s", ".globl main\n" + function("main", BODY))
    program = compile_program(tmp_path / "loop", source)
    assert bento.patch(program, dry_run=True).counts["rewritten"] == 2
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(bento.BentoError, match="the audit failed"):
        bento.patch(program)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["loop", "loop.s"]
