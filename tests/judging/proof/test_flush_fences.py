"""Which mfences the proof lets become an sfence under `fences-for-flushes`."""

import pytest

from bento.judging.proof import prove
from bento.support.assumptions import FENCES_FOR_FLUSHES
from tests.judging.proof.pairs import FULL, patched_function, tamper
from tests.rewriting.rewriter.building import function

# Each body has one mfence that keeps the load of rcx behind a store.
STORE, LOAD = "mov [rsi], rdx", "mov rcx, [rsi+128]"
LOOP = "jmp 2f; 1: clwb [rdi]; add rdi, 64; 2: cmp rdi, r8; jb 1b"
EXCUSED = {
    "after a flush": f"{STORE}; clwb [rdi]; mfence; {LOAD}",
    "before a flush": f"{STORE}; mfence; {LOAD}; clwb [rdi]",
    "before a loop that may run no round": f"{STORE}; mfence; {LOAD}; {LOOP}",
    "before a helper's flush": f"{STORE}; mfence; {LOAD}; call flush; xor eax, eax",
}
NEEDED = {
    "a store before the flush": f"{STORE}; mfence; {LOAD}; {STORE}; clwb [rdi]",
    "a store after the flush": f"clwb [rdi]; {STORE}; mfence; {LOAD}",
}
HELPER = function("flush", "clwb [rdi]; ret")


@pytest.mark.parametrize("name", EXCUSED | NEEDED)
def test_only_an_mfence_in_the_window_of_a_flush_is_excused(tmp_path, name):
    body = (EXCUSED | NEEDED)[name]
    pair = patched_function(tmp_path, f"{body}; xor eax, eax; ret", HELPER)
    tamper(pair[1], FULL, "0f1f440000")
    assert [function.risk for function in prove(*pair).unproved] == ["load-order"]
    assert prove(*pair, [FENCES_FOR_FLUSHES]).passed == (name in EXCUSED)


def test_the_mfence_after_a_flush_that_still_evicts_is_not_excused(tmp_path):
    body = f"{STORE}; clflushopt [rdi]; clflushopt [rdi+64]; mfence; {LOAD}; xor eax, eax; ret"
    pair = patched_function(tmp_path, body)
    tamper(pair[1], FULL, "0f1f440000")
    assert prove(*pair, [FENCES_FOR_FLUSHES]).passed
    tamper(pair[1], "660fae37", "660fae3f")
    assert not prove(*pair, [FENCES_FOR_FLUSHES]).passed
