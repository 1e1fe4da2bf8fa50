"""The checker behind the other tests, on pairs whose verdicts are known."""

import pytest

from tests.rewriting.rewriter.building import ALONE, LINE_ORDER, case, stepped_assembly
from tests.rewriting.rewriter.execution import execute
from tests.rewriting.rewriter.guarantees import faults

_WORDS = {
    "x=1": "mov qword ptr [rdi], 1",
    "x2=1": "mov qword ptr [rdi+8], 1",
    "y=1": "mov qword ptr [rdi+64], 1",
    "y=2": "mov qword ptr [rdi+64], 2",
    "dram=1": "mov qword ptr [rip+shared], 1",
    "stack=1": "mov qword ptr [rsp-8], 1",
    "escape": "lea r8, [rsp-8]; mov [rip+shared], r8",
    "nt-y": "movnti [rdi+64], rsi",
    "nt-x2": "movnti [rdi+8], rsi",
    "load": "mov r8, [rdi+128]",
    "xchg": "xchg [rip+shared], r8",
    "getpid": "mov eax, 39; syscall; mov eax, 0",
    "FLx": "clflush [rdi]",
    "FLy": "clflush [rdi+64]",
    "WBx": "clwb [rdi]",
    "WBy": "clwb [rdi+64]",
    "SF": "sfence",
    "MF": "mfence",
    "LOCK": "lock not byte ptr [rsp-136]",
}
ASSUMPTIONS = [(), ALONE, LINE_ORDER]
ALWAYS, IF_ALONE, IF_LINE_ORDER, NEVER = range(4)

# The original, its replacement, and the weakest assumption under which that is sound.
PAIRS = [
    ("FLx", "SF WBx SF", ALWAYS),
    ("FLx", "WBx SF", IF_ALONE),
    ("FLx", "SF WBx", NEVER),
    ("FLx", "SF WBy SF", NEVER),
    ("SF x=1 FLx MF", "SF x=1 WBx MF", ALWAYS),
    ("x=1 FLx MF", "x=1 WBx MF", IF_ALONE),
    ("SF x=1 y=1 FLx MF", "SF x=1 y=1 WBx MF", IF_ALONE),
    ("FLx FLy", "SF WBx WBy SF", ALWAYS),
    ("FLx y=1 MF", "SF WBx y=1 MF", NEVER),
    ("FLx nt-y MF", "SF WBx nt-y MF", NEVER),
    ("FLx getpid MF", "SF WBx getpid MF", NEVER),
    ("getpid FLx", "getpid SF WBx SF", ALWAYS),
    ("FLx dram=1 MF", "SF WBx dram=1 MF", IF_ALONE),
    ("FLx stack=1 load MF", "SF WBx stack=1 load MF", ALWAYS),
    ("escape FLx stack=1 MF", "escape SF WBx stack=1 MF", IF_ALONE),
    ("FLx xchg", "SF WBx xchg", ALWAYS),
    ("MF load", "SF load", IF_ALONE),
    ("MF load", "SF LOCK load", ALWAYS),
    ("MF load MF", "MF load", ALWAYS),
    ("MF load MF", "load MF", IF_ALONE),
    ("x=1 FLx MF", "x=1 SF LOCK WBx SF", ALWAYS),
    ("SF nt-y SF", "SF nt-y", NEVER),
    ("SF y=1 SF nt-x2 SF", "SF y=1 nt-x2 SF", IF_ALONE),
    ("FLx load FLx", "load SF WBx SF", ALWAYS),
    ("FLx load FLx", "SF WBx load SF", IF_ALONE),
    ("x=1 FLx x2=1 FLx", "x=1 FLx x2=1", NEVER),
    ("SF x=1 FLx x2=1 FLx", "SF x=1 x2=1 FLx", IF_LINE_ORDER),
    ("SF x=1 FLx nt-x2 FLx", "SF x=1 nt-x2 FLx", NEVER),
    ("WBx y=1 WBx SF", "y=1 WBx SF", ALWAYS),
    ("WBx SF y=1 WBx SF", "SF y=1 WBx SF", NEVER),
    ("y=1", "y=2", NEVER),
]


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    def run_side(side):
        bodies = ["; ".join(_WORDS[word] for word in pair[side].split()) for pair in PAIRS]
        text = "".join(case(f"pair_{n}", f"{body}; ret") for n, body in enumerate(bodies))
        return execute(stepped_assembly(tmp_path_factory.mktemp("pairs") / "program", text))

    before, after = run_side(0), run_side(1)
    return [faults(before, after, assume) for assume in ASSUMPTIONS]


@pytest.mark.parametrize("number", range(len(PAIRS)), ids=[f"{a} > {b}" for a, b, _ in PAIRS])
def test_verdict(verdicts, number):
    sound = [(f"pair_{number}", 0) not in found for found in verdicts]
    assert sound == [level >= PAIRS[number][2] for level in range(len(ASSUMPTIONS))]
