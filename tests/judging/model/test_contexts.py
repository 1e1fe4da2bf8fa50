"""Rewrites, placed in random programs. LITMUS_CONTEXTS sets how many each one gets."""

import os
import random

import pytest

from bento.judging.model import OK, verdict

CONTEXTS = int(os.environ.get("LITMUS_CONTEXTS", "30"))

STORES = ["a=1", "a2=2", "b=1", "v=1", "v=1", "u=1", "nt v=1", "nt a3=1", "nt b=1", "s=1"]
ORDERING = ["SF", "MF", "WB a", "WB b", "FL a", "FL b", "xchg u=1"]
EFFECTS = ["d=1", "d=1", "nt d=1", "out=1", "u=2", "r8=u; if r8==0; d=1", "r8=a; r9=u"]


def some(rng, choices, most):
    return "; ".join(rng.choices(choices, k=rng.randint(0, most)))


def quiet(rng, *, flushes=("WB a", "WB b", "FL a", "FL b")):
    return some(rng, ["r=u", "r1=a", "r2=b", "s=1", *flushes], 2)


def rival(rng, mark):
    """A thread that writes, looks at what the others did, and records what it saw."""
    write = rng.choice(["a=2", "a=2", "b=2", "u=2", "u=2", "nt a=2", ""])
    order = rng.choice(["MF", "MF", "MF", "", "FL a", "FL b", "WB a; SF"])
    look = f"r={rng.choice(['v', 'v', 'v', 'u', 'a', 'a2', 'b', 'd'])}"
    then = rng.choice([f"if r==0; {mark}=1", f"if r==0; {mark}=1", f"if r==1; {mark}=1", "r1=v"])
    return f"{write}; {order}; {look}; {then}"


def in_context(rng, rewrite, threads):
    before = f"{some(rng, STORES + ORDERING, 1)}; {rng.choice(STORES)}"
    after = f"{some(rng, ORDERING, 1)}; {rng.choice(EFFECTS)}"
    if threads == 1:
        before = f"{some(rng, STORES + ORDERING, 3)}; {before}"
    rivals = [rival(rng, mark) for mark in "ef"[: threads - 1]]
    return " || ".join([f"{before}; {rewrite}; {after}", *rivals])


def deferred(rng):
    return f"[WB a >]; r=u; {quiet(rng)}; [> WB a]; {quiet(rng)}; {rng.choice(['SF', 'MF', ''])}"


SOUND = {
    "clflush between fences": lambda rng: "[FL a > SF; WB a; SF]",
    "later mfence of a quiet window": lambda rng: f"MF; {quiet(rng)}; WB a; [MF > SF]",
    "hoisted full barrier": lambda rng: "[FL a; MF > SF; xchg s2=0; WB a; SF]",
    "hoisted over loads": lambda rng: (
        f"[> SF; xchg s2=0]; {quiet(rng, flushes=())}; [FL a > WB a]; "
        f"{quiet(rng, flushes=['[FL b > WB b]'])}; [MF > SF]"
    ),
    "sfence between flushes": lambda rng: f"SF; WB b; [SF >]; {quiet(rng)}; WB a; SF",
    # Under fences-for-flushes, the program is taken as if it had been written with sfence.
    "fences for flushes": lambda rng: (
        f"SF; {quiet(rng, flushes=())}; [FL a; SF; SF; FL b > WB a; WB b]; SF"
    ),
    "deferred clwb": deferred,
    "further clwb": lambda rng: f"[> WB a]; {some(rng, STORES + ORDERING, 2)}",
    "clwb rises past stores": lambda rng: (
        f"[> WB a]; {some(rng, ['b=1', 'v=1', 'nt v=1', 's=1', 'WB b', 'FL b'], 3)}; [WB a >]; SF"
    ),
    "sfence sinks": lambda rng: f"WB a; [SF >]; {quiet(rng, flushes=['FL a', 'FL b'])}; [> SF]",
    # No rival writes line c.
    "streamed copy": lambda rng: (
        f"[copy c=1; {rng.choice(['FL c', 'WB c; SF'])} > SF; nt c=1; SF]; r7=c"
    ),
}
WITH_PERSISTENT_CACHES = {
    "clwb goes": lambda rng: "[WB a >]",
    "clflush becomes sfence": lambda rng: "[FL a > SF]",
    "a stream is cached": lambda rng: "[nt a=1 > a=1]",
    "no stream on either side": lambda rng: (
        f"SF; a=1; [{rng.choice(['FL a', 'WB a; SF'])} >]; {rng.choice(['b=1', 'u=1'])}; SF"
    ),
}
LINE_ORDER = "a=1; [FL a > SF]; MF; a2=1; FL a; MF"


def counterexamples(make, thread_counts, contexts, persistent_caches=False):
    rng = random.Random(1)
    for _ in range(contexts):
        program = in_context(rng, make(rng), rng.choice(thread_counts))
        if (found := verdict(program, "px86", persistent_caches)) != OK:
            yield program, found


@pytest.mark.parametrize("name", SOUND)
def test_sound_with_any_number_of_threads(name):
    assert next(counterexamples(SOUND[name], [2, 2, 2, 3], CONTEXTS), None) is None


@pytest.mark.parametrize("name", WITH_PERSISTENT_CACHES)
def test_sound_with_persistent_caches(name):
    found = counterexamples(WITH_PERSISTENT_CACHES[name], [1, 2, 2, 3], CONTEXTS, True)
    assert next(found, None) is None


def test_line_order_is_sound_with_one_thread():
    assert next(counterexamples(lambda rng: LINE_ORDER, [1], CONTEXTS), None) is None


@pytest.mark.parametrize(
    "unsound",
    [
        "[FL a > WB a; SF]",
        "[FL a; MF > SF; WB a; SF]",
        "[FL a; MF > SF; xchg s2=0; WB a]",
        "WB b; [SF >]; WB a; SF",
        "[WB a >]; SF; [> WB a]",
        "[> WB a]; v=1; [FL a > SF]",
        LINE_ORDER,
    ],
)
def test_the_contexts_expose_near_misses(unsound):
    assert next(counterexamples(lambda rng: unsound, [2], 1000), None) is not None
