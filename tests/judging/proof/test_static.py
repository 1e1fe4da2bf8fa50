"""`verify --static`, on outputs that were changed after bento wrote them."""

import json
import random
from pathlib import Path

import pytest

import bento
from bento.binary.elf import abi, load_image
from bento.binary.facts.clocks import Clocks
from tests import tools
from tests.judging.proof.pairs import CLWB, FULL, MFENCE, NOP, SFENCE, patched_function, tamper

BODY = """mov [rsi], rdx; mov eax, 7; clflush [rdi]; mov [rsi+64], rdx; mfence; mov rcx, [rsi+128]
test rcx, rcx; jz 1f; clflush [rdi+64]; add eax, 2; 1: ret"""
DELAYED = """mov [rsi], rdx; mfence; rdtsc; clflush [rdi]; 1: rdtsc; cmp eax, ecx; jb 1b; mfence
xor eax, eax; ret"""
STREAMED = "movntdq [rsi+16], xmm1; clflush [rdi]; sfence; xor eax, eax; ret"
MOVNTDQ, MOVDQA = "660fe74e10", "660f7f4e10"


@pytest.fixture
def pair(tmp_path, request):
    return patched_function(tmp_path, getattr(request, "param", BODY))


def test_bentos_output_is_proved(pair):
    document = json.loads(tools.bento("verify", "--static", "--json", *pair).stdout)
    assert (document["verdict"], [f["name"] for f in document["functions"]]) == (
        "proved",
        ["commit"],
    )


@pytest.mark.parametrize(
    ("old", "new", "occurrence", "risk"),
    [
        (SFENCE, NOP, 0, "store-order durability"),
        (SFENCE, NOP, 1, "store-order durability"),
        (SFENCE, NOP, -1, "store-order durability"),
        (CLWB, "0f1f4000", 0, "durability"),
        (CLWB, "660fae36", 0, "durability"),
        (FULL, "0f1f440000", 0, "load-order"),
        ("83c002", "83c003", 0, "result"),
        ("4885c974", "4885c975", 0, "result"),
        ("48895640", "48895648", 0, "result"),
    ],
)
def test_a_lost_guarantee_is_named(pair, old, new, occurrence, risk):
    tamper(pair[1], old, new, occurrence)
    (failure,) = bento.verify(*pair, static=True).unproved
    assert failure.name == "commit" and failure.risk in risk.split() and failure.path
    assert "commit" in tools.bento("verify", "--static", *pair, status=1).stdout


@pytest.mark.parametrize(
    ("old", "new"), [(SFENCE, MFENCE), (CLWB, "900fae3f"), (FULL, MFENCE + "6690")]
)
def test_a_stronger_form_is_still_proved(pair, old, new):
    tamper(pair[1], old, new)
    assert bento.verify(*pair, static=True).passed


@pytest.mark.parametrize("prefetch", ["0f0d0b", "0f180b"], ids=["prefetchw", "prefetcht0"])
def test_a_prefetch_may_name_any_address(pair, prefetch):
    tamper(pair[1], SFENCE + FULL, MFENCE + prefetch + "6690")
    assert bento.verify(*pair, static=True).passed


@pytest.mark.parametrize("pair", [DELAYED], indirect=True, ids=["delayed"])
def test_a_timer_read_needs_the_lfence_after_a_locked_no_op(pair):
    assert bento.verify(*pair, static=True).passed
    tamper(pair[1], "f083042400 0faee8", FULL + NOP)
    (failure,) = bento.verify(*pair, static=True).unproved
    assert "read of the clock" in failure.message


@pytest.mark.parametrize("pair", [STREAMED], indirect=True, ids=["streamed"])
@pytest.mark.parametrize(
    ("old", "new"),
    [(MOVNTDQ, MOVDQA), (MOVDQA, "660f7f4e20"), (MOVDQA, "660f7f5610"), (MOVDQA, "660f6f4e10")],
    ids=["in the safe version", "elsewhere", "from another register", "as a load"],
)
def test_a_stream_is_cached_only_as_it_was(pair, old, new):
    bento.patch(*pair, assume=["persistent-caches"])
    assert bento.verify(*pair, static=True).passed
    tamper(pair[1], old, new)
    assert bento.verify(*pair, static=True).verdict == "violation"


@pytest.mark.parametrize("pair", [STREAMED], indirect=True, ids=["streamed"])
def test_a_stream_is_cached_only_under_the_assumption(pair):
    bento.patch(*pair, assume=["persistent-caches"])
    pair[1].write_bytes(pair[1].read_bytes().replace(b'["persistent-caches"]', b"[]".ljust(21)))
    (failure,) = bento.verify(*pair, static=True).unproved
    assert "stays in the cache" in failure.message


def test_an_assumption_counts_only_if_the_record_names_it(pair):
    bento.patch(pair[0], pair[1], assume=["single-threaded"])
    assert bento.verify(*pair, static=True).assume == ["single-threaded"]
    pair[1].write_bytes(pair[1].read_bytes().replace(b'["single-threaded"]', b"[]".ljust(19)))
    assert bento.verify(*pair, static=True).verdict == "violation"


def test_what_is_not_proved_gets_status_2(pair, tmp_path):
    assert "no record" in tools.bento("verify", "--static", pair[0], "/bin/true", status=2).stderr
    assert bento.verify("/bin/true", pair[1], static=True).status == 2
    bento.patch(pair[0], tmp_path / "asserted", redirect=["commit=persist-line"])
    assert "asserted" in bento.verify(pair[0], tmp_path / "asserted", static=True).cause


def test_damage_is_never_proved_by_accident_and_never_crashes(pair, tmp_path):
    image, rng = load_image(pair[1]), random.Random(0)
    text = image.section(".text")
    for round_ in range(150):
        data, hits_code = bytearray(image.data), round_ % 10 == 0
        at = (
            rng.randrange(text.offset, text.offset + text.size)
            if hits_code
            else rng.randrange(len(data))
        )
        data[at] ^= 1 << rng.randrange(8)
        Path(tmp_path, "damaged").unlink(missing_ok=True)
        Path(tmp_path, "damaged").write_bytes(data[: at if round_ % 7 == 6 else None])
        try:
            assert not (
                bento.verify(pair[0], tmp_path / "damaged", static=True).passed and hits_code
            )
        except bento.BentoError:
            continue


def test_a_held_line_must_be_decoded_before_its_flush(tmp_path):
    pair = patched_function(tmp_path, "clflush [rdi]; clflush [rsi]; sfence; xor r11d, r11d; ret")
    tamper(pair[1], "49f7db7405", "9090909090", -1)
    assert bento.verify(*pair, static=True).unproved


@pytest.mark.parametrize(("kind", "field"), [(abi.PT_PHDR, 16), (abi.PT_INTERP, 8)])
def test_a_program_header_that_points_elsewhere_is_not_proved(pair, kind, field):
    image = load_image(pair[1])
    number, data = [segment.type for segment in image.segments].index(kind), bytearray(image.data)
    data[image.header.segments_offset + number * abi.SEGMENT.size + field] ^= 8
    (damaged := pair[1].with_name("damaged")).write_bytes(data)
    assert not bento.verify(pair[0], damaged, static=True).passed


@pytest.mark.parametrize(("callee", "is_proved"), [("clock_gettime", False), ("getpid", True)])
def test_an_mfence_also_orders_a_call_for_the_time(tmp_path, monkeypatch, callee, is_proved):
    monkeypatch.setattr(Clocks, "is_read_after", lambda *_: False)
    body = f"push rax; clflush [rdi]; mfence; call {callee}@plt; pop rax; ret"
    warnings = " ".join(bento.patch(patched_function(tmp_path, body)[0]).warnings)
    assert ("read of the clock" in warnings) != is_proved


@pytest.mark.parametrize("call", ["now()", "timer()", "early + timer()", "other()"])
def test_the_proof_follows_wrappers_and_pointers_to_a_clock(tmp_path, monkeypatch, call):
    monkeypatch.setattr(Clocks, "is_read_after", lambda *_: False)
    source = tmp_path / "timed.c"
    source.write_text(
        "long clock(void), getpid(void);"
        "__attribute__((noinline)) long now(void) { return clock() / 2; }"
        "__attribute__((noinline)) long other(void) { return getpid() / 2; }"
        "long (*variable)(void) = now;"
        "int main(int count, char **words) {"
        f"  long (*timer)(void) = variable, early = {'timer()' if 'early' in call else 0};"
        "   ++**words, __builtin_ia32_clflush(*words), __builtin_ia32_mfence();"
        f"  return 1 + {call}; }}"
    )
    program = tools.compile_program(tmp_path / "timed", "-O2", "-s", "-w", source)
    result = bento.patch(program, dry_run=True)
    assert ("read of the clock" in " ".join(result.warnings)) == (call != "other()")
