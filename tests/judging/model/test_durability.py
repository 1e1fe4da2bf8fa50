"""The litmus machine, the ledger of pending writes and its array version must agree."""

import random
from itertools import product

import numpy as np
import pytest

from bento.judging.model import (
    NEVER,
    WORDS_PER_LINE,
    BarrierColumns,
    PendingWrites,
    Route,
    WriteColumns,
    crash_states,
    durable_steps,
    keeps_line_order,
    parse_program,
)
from bento.judging.model.machine import ROUTES
from bento.running.events import Kind

KINDS = {"FL": Kind.CLFLUSH, "WB": Kind.CLWB, "MS": Kind.MSYNC}
PLATFORMS = list(product(["px86", "per-word"], [False, True]))


def ledger_states(run, reading="px86", persistent_caches=False):
    """The crash states of one run, given as (thread, instruction) pairs."""
    ledger, stores, states = PendingWrites(reading, persistent_caches), [], {()}
    for thread, step in run:
        if step.operation in ("SF", "MF", "xchg"):
            ledger.fence(thread)
        if step.operation in KINDS:
            ledger.flush(KINDS[step.operation], thread, [step.location[0]])
        elif step.operation in ROUTES:
            ledger.store(
                len(stores), thread, step.location[0], step.location, ROUTES[step.operation]
            )
            stores.append(step)
        pending = [index for line in ledger.lines() for index in ledger.in_line(line)]
        for losses in product([False, True], repeat=len(pending)):
            lost = {index for index, loses in zip(pending, losses, strict=True) if loses}
            kept = [index for index in range(len(stores)) if index not in lost]
            if not any(
                a < b and ordered(stores[a], stores[b], reading) for a in lost for b in kept
            ):
                image = {stores[index].location: stores[index].value for index in kept}
                states.add(tuple(sorted(image.items())))
    return states


def ordered(older, younger, reading):
    in_order = all(keeps_line_order(ROUTES[s.operation], reading) for s in (older, younger))
    return older.location == younger.location or (
        in_order and older.location[0] == younger.location[0]
    )


def random_thread(rng, length, first_value=1):
    stores = ["{}", "{}", "{}", "nt {}", "nt {}", "rep {}", "xchg {}"]
    barriers = ["SF", "MF", *(f"{kind} {line}" for kind in KINDS for line in "ab")]
    return "; ".join(
        rng.choice(stores).format(f"{rng.choice(['a', 'a', 'a2', 'b'])}={first_value + n}")
        if rng.random() < 0.65
        else rng.choice(barriers)
        for n in range(length)
    )


def streams_past_a_cached_store(thread):
    """Persistent caches let a non-temporal store overtake, which a recorded run does not show."""
    buffered = False
    for step in thread:
        if step.operation == "nt" and buffered:
            return True
        if step.operation != "WB":
            buffered = step.operation in ("store", "rep") or (buffered and step.operation == "nt")
    return False


@pytest.mark.parametrize(("reading", "caches"), PLATFORMS)
def test_the_ledger_gives_the_machines_states_for_one_thread(reading, caches):
    rng = random.Random(1)
    for _ in range(250):
        text = random_thread(rng, 6)
        (thread,) = parse_program(text)
        found = ledger_states([(0, step) for step in thread], reading, caches)
        expected = crash_states(text, reading, caches)
        if caches and streams_past_a_cached_store(thread):
            assert found <= expected, text
        else:
            assert found == expected, text


@pytest.mark.parametrize("caches", [False, True])
def test_each_interleaving_of_two_threads_gives_states_of_the_machine(caches):
    rng = random.Random(2)
    for _ in range(60):
        text = f"{random_thread(rng, 3)} || {random_thread(rng, 3, 10)}"
        threads, turns = [list(own) for own in parse_program(text)], rng.sample([0, 1] * 3, 6)
        run = [(turn, threads[turn].pop(0)) for turn in turns]
        assert ledger_states(run, "px86", caches) <= crash_states(text, "px86", caches), text


@pytest.mark.parametrize(
    ("text", "caches", "is_ordered"),
    [
        ("nt a=1; b=1", False, False),
        ("nt a=1; FL a; b=1", False, True),
        ("nt a=1; MS a; b=1", False, True),
        ("nt a=1; WB a; b=1", False, False),
        ("nt a=1; FL c; b=1", False, False),
        ("a=1; WB a; MS c; b=1", False, False),
        ("a=1; b=1", True, True),
        ("nt a=1; b=1", True, False),
        ("nt a=1; FL c; b=1", True, True),
    ],
)
def test_what_orders_a_before_b(text, caches, is_ordered):
    run = [(0, step) for step in parse_program(text)[0]]
    for states in crash_states(text, "px86", caches), ledger_states(run, "px86", caches):
        assert ((("b", 1),) not in states) == is_ordered


@pytest.mark.parametrize(("reading", "caches"), PLATFORMS)
def test_the_array_version_agrees_with_the_ledger(reading, caches):
    rng = random.Random(3)
    kinds = [Kind.CLFLUSH, Kind.CLFLUSHOPT, Kind.CLWB, Kind.SFENCE, Kind.LOCKED, Kind.MSYNC]
    for _ in range(150):
        ledger, writes, barriers, expected = PendingWrites(reading, caches), [], [], {}
        base, lines = rng.choice([0, 5, 1 << 50]), rng.choice([2, 11])
        stores = rng.choice([0, 0.5, 0.8, 0.8])
        for step in range(rng.randrange(60)):
            thread, line = rng.randrange(3), base + rng.randrange(lines)
            if rng.random() < stores:
                route, first = rng.choice(list(Route)), line * WORDS_PER_LINE + rng.randrange(3)
                for word in range(first, first + rng.choice([1, 1, 2])):
                    durable = ledger.store(len(writes), thread, line, word, route)
                    expected.update(dict.fromkeys(durable, step + 1))
                    writes.append((step, word, thread, route))
                continue
            kind = rng.choice(kinds)
            size = rng.randrange(12) if kind == Kind.MSYNC else 1
            barriers.append((step, kind, thread, line, size))
            if kind in (Kind.SFENCE, Kind.LOCKED):
                durable = ledger.fence(thread)
            else:
                durable = ledger.flush(kind, thread, range(line, line + size)).durable
            expected.update(dict.fromkeys(durable, step))
        found = durable_steps(
            WriteColumns(*np.array(writes, np.int64).reshape(-1, 4).T),
            BarrierColumns(*np.array(barriers, np.int64).reshape(-1, 5).T),
            reading,
            caches,
        )
        assert found.tolist() == [expected.get(index, NEVER) for index in range(len(writes))]
