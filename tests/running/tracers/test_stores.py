"""Recording stores. The probe must agree with the ptrace observer."""

import io

import pytest

from bento.binary.elf import Symbols, load_image
from bento.running.events import Detail, Flag, Kind
from tests.running.tracers.tracing import PROGRAMS, counts, functions, gaps, play
from tests.tools import compile_program, run


def assert_replays(trace, pool):
    index = [mapping.pm and mapping.path for mapping in trace.mappings].index(str(pool))
    trace.replay(index, image := io.BytesIO())
    content = pool.read_bytes()
    assert any(content) and image.getvalue().ljust(len(content), b"\0") == content
    assert (trace.outcome.status, gaps(trace)) == (0, [])


@pytest.mark.parametrize("detail", [Detail.STORES, Detail.ORDER])
@pytest.mark.parametrize(
    "scene", ["stores", "threads", "forks", "signals", "faults", "spin", "traps"]
)
def test_replaying_the_stores_gives_the_pool(build, engine, tmp_path, scene, detail):
    assert_replays(play(build(), scene, tmp_path, engine=engine, detail=detail), tmp_path / "pool")


# The exec kills the first thread at any point of its loop, so one run may miss a race.
@pytest.mark.parametrize("attempt", range(6))
def test_an_exec_from_a_second_thread(build, engine, tmp_path, attempt):
    trace = play(
        build(),
        "usurps",
        tmp_path,
        build(),
        "basic",
        tmp_path / "next",
        engine=engine,
        detail=Detail.ORDER,
    )
    assert_replays(trace, tmp_path / "next")
    assert_replays(trace, tmp_path / "pool")


def test_earlier_contents_and_moved_mappings(build, engine, tmp_path):
    (second := tmp_path / "second").write_bytes(b"before" * 3000)
    assert_replays(
        play(build(), "remaps", tmp_path, second, engine=engine, detail=Detail.STORES), second
    )


@pytest.mark.parametrize("avoided", ["", "-AVX512VL", "-AVX512VL,-AVX_Fast_Unaligned_Load,-AVX2"])
def test_stores_of_each_width_give_what_they_give_untraced(build, engine, tmp_path, avoided):
    env = {"GLIBC_TUNABLES": f"glibc.cpu.hwcaps={avoided}"}
    run(build(), "stores", tmp_path / "untraced", env=env)
    play(build(), "stores", tmp_path, engine=engine, detail=Detail.STORES, env=env)
    assert (tmp_path / "pool").read_bytes() == (tmp_path / "untraced").read_bytes()


def test_kinds_of_store_output_and_msync(build, engine, tmp_path):
    events = list(play(build(), "stores", tmp_path, engine=engine, detail=Detail.STORES).events())
    stores = {event.offset: (event.flags, event.data) for event in events if event.data}
    assert stores[8] == (Flag.LOCKED, (3).to_bytes(8, "little"))
    assert stores[64] == (Flag.NON_TEMPORAL, (9).to_bytes(8, "little"))
    assert stores[200_000] == (Flag.STRING, b"\5" * 9000)
    assert stores[300_000] == stores[400_000] == (Flag.KERNEL, b"kernel")
    effects = [(e.kind, e.offset, e.size) for e in events if e.kind in (Kind.OUTPUT, Kind.MSYNC)]
    assert effects == [(Kind.OUTPUT, 5, 5), (Kind.MSYNC, 4096, 4096)]


def test_synchronous_writes_links_and_masked_stores(build, engine, tmp_path):
    link = tmp_path / "link"
    trace = play(build(), "syncs", tmp_path, link, engine=engine, detail=Detail.STORES)
    events = [(e.kind, e.offset, e.size) for e in trace.events() if trace.mappings[e.mapping].pm]
    assert events == [(Kind.STORE, 70, 6), (Kind.MSYNC, 70, 6), (Kind.STORE, 0, 8)]


def test_what_the_kernel_writes_to_a_pool_is_recorded(engine, tmp_path):
    program = compile_program(tmp_path / "writes", "-pthread", PROGRAMS / "kernel_writes.c")
    trace = play(program, "all", tmp_path, engine=engine, detail=Detail.STORES)
    assert_replays(trace, tmp_path / "pool")
    stores = [event for event in trace.events() if event.kind == Kind.STORE]
    (status,) = (event for event in stores if event.offset == 16384 - 4 + 1)
    assert (status.flags, status.data) == (Flag.KERNEL, b"\7")
    assert functions(trace, status)[1] == "main"
    assert [event.offset for event in stores if event.thread == 1] == [0, 2049 * 8]


def test_a_change_that_no_store_explains_is_stated(build, engine, tmp_path):
    assert gaps(play(build(), "truncates", tmp_path, engine=engine, detail=Detail.STORES)) == [
        "stores"
    ]


@pytest.mark.parametrize(
    ("detail", "expected"),
    [
        (Detail.STORES, "STORE CLWB SFENCE STORE CLWB LOCKED"),
        (Detail.ORDER, "STORE CLWB VISIBLE_STORE SFENCE STORE CLWB LOCKED VISIBLE_STORE"),
    ],
)
def test_what_lies_between_a_flush_and_its_fence(build, engine, tmp_path, detail, expected):
    events = play(build(), "window", tmp_path, engine=engine, detail=detail).events()
    kinds = " ".join(event.kind.name for event in events if event.kind < Kind.SYSCALL)
    # The probe also sees what comes before the first store to PM, and goes on for longer.
    assert expected in kinds if engine == "probe" and detail == Detail.ORDER else expected == kinds


def test_stores_to_the_heap(build, engine, tmp_path):
    events = list(
        play(
            build("static"), "heap", tmp_path, engine=engine, detail=Detail.STORES, pm=["all"]
        ).events()
    )
    flush = next(event for event in events if event.kind == Kind.CLFLUSH)
    stored = [event.data[0] for event in events if event.data and event.offset == flush.offset]
    assert stored[-4:] == [1, 2, 3, 4]


def test_followed_calls_enclose_their_events(build, tmp_path):
    symbols = Symbols(load_image(build())).between(0, 1 << 40)
    calls = [(build(), symbol.address) for symbol in symbols if symbol.name == "persist"]
    trace = play(build(), "basic", tmp_path, engine="ptrace", calls=calls)
    kinds = [event.kind.name for event in trace.events()]
    assert kinds[:4] == ["CALL_ENTER", "CLFLUSH", "MFENCE", "CALL_RETURN"]
    assert counts(trace)["call_return"] == 4


def test_addresses_repeat_without_aslr(build, tmp_path):
    def layout():
        return {area.start for area in play(build(), "basic", tmp_path, aslr=False).areas}

    assert layout() == layout()


@pytest.mark.parametrize("scene", ["stores", "basic", "faults", "operands"])
def test_both_engines_see_the_same_stores_on_the_same_paths(build, tmp_path, scene):
    def stores(engine):
        trace = play(build(), scene, tmp_path, engine=engine, detail=Detail.STORES)
        return [
            (e.offset + e.size, e.flags, e.data[-64:], functions(trace, e))
            for e in trace.events()
            if e.kind == Kind.STORE
        ]

    assert stores("probe") == stores("ptrace")
