"""Checks that each pair of short sequences that the proof accepts is sound in the Px86 machine.

    python -m tests.judging.proof.agreement 250 [FIRST STOP]

That takes 250 forms of each skeleton, which differ in their flushes and fences, and proves every
form against every other: a million pairs. FIRST and STOP choose some of the skeletons.
"""

import random
import re
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

from bento.judging.model.machine import behaviours
from bento.judging.model.notation import parse_program
from tests.judging.proof.sequence_pairs import LOCKED_NO_OP, Bodies, machine_code

ALONE, CACHES, FOR_FLUSHES = "single-threaded", "persistent-caches", "fences-for-flushes"
# The accesses that both sides make, and what is assumed.
SKELETONS = [
    ("", ()),
    ("a=1", ()),
    ("a=1; b=1", ()),
    ("a=1; a2=1", ()),
    ("nt a=1; b=1", ()),
    ("a=1; nt b=1", ()),
    ("a=1; r=u", ()),
    ("r=a3; if r==1; b=1", ()),
    ("a=1; s=1; xchg b=1", ()),
    ("b=1; r=a3; a=1", ()),
    ("a=1; r=u; nt b=1", (ALONE,)),
    ("nt a2=1; a=1; b=1", (ALONE,)),
    ("a=1; a2=1; b=1", (ALONE, "line-order")),
    ("nt a=1; r=u; b=1", (CACHES,)),
    ("a=1; r=u", (FOR_FLUSHES,)),
    ("a=1; b=1; r=u", (FOR_FLUSHES,)),
]
_ORDERING = ["FL a", "WB a", "WB a", "FL b", "WB b", "SF", "SF", "SF", "MF", LOCKED_NO_OP]
_MOST_ADDED = 4
# What the caller may have left pending, what it does next, and what another thread does.
_ONE_THREAD = ["nt c=1; {}; d=1", "c=1; WB c; {}; nt d=1", "b2=1; a3=1; {}; d=1"]
_TWO_THREADS = [
    "v=1; {}; d=1 || a3=1; MF; r=v; if r==0; e=1",
    "{}; d=1 || b3=1; MF; r=a; if r==0; e=1",
    "{}; WB c; SF; d=1 || c=1; MF; r=b; if r==0; e=1",
    "v=1; {}; r2=u || u=1; MF; r=v; r2=a",
    "{}; nt v=1 || r=v; r2=b; r7=a",
]


def forms_of(skeleton, count, rng):
    """Half are one edit away from another, since the proof accepts few unrelated pairs."""
    accesses, found = [word for word in skeleton.split("; ") if word], {}
    while len(found) < count:
        is_edit = found and rng.random() < 0.5
        form = list(rng.choice(list(found)) if is_edit else accesses)
        added = [n for n, word in enumerate(form) if word in _ORDERING]
        if is_edit and added and rng.random() < 0.7:
            word = form.pop(at := rng.choice(added))
            weaker = {"FL": [f"WB {word[3:]}", "SF"], "MF": ["SF", LOCKED_NO_OP]}.get(word[:2], [])
            at, words = rng.choice([(at, weaker), (rng.randint(0, len(form)), [word])])
            form[at:at] = words
        else:
            for _ in range(1 if is_edit else rng.randint(0, _MOST_ADDED)):
                form.insert(rng.randint(0, len(form)), rng.choice(_ORDERING))
        if len(form) <= len(accesses) + _MOST_ADDED + 1:
            found[tuple(form)] = None
    return ["; ".join(form) for form in found]


def as_assumed(thread, assume):
    """The user's word that an mfence beside a flush orders no load."""
    if FOR_FLUSHES not in assume:
        return thread
    windows = re.split(r"((?:nt |xchg )?\b[abv]\d?=1)", thread)
    return "".join(w.replace("MF", "SF") if re.search("FL|WB", w) else w for w in windows)


@cache
def _behaviours(context, thread, has_persistent_caches):
    return behaviours(parse_program(context.format(thread)), "px86", has_persistent_caches)


def counterexample(old, new, assume):
    for context in _ONE_THREAD + _TWO_THREADS * (ALONE not in assume):
        before, after = (
            _behaviours(context, thread, CACHES in assume)
            for thread in (as_assumed(old, assume), new)
        )
        if not (after.crashes <= before.crashes and after.outcomes <= before.outcomes):
            return context.format(f"[{old} > {new}]")
    return None


def check_skeleton(skeleton, assume, count, folder, seed=0):
    """Returns counts, and a litmus program for each pair that was wrongly proved."""
    forms = forms_of(skeleton, count, random.Random(seed))
    bodies, codes = Bodies(folder, forms, assume), list(map(machine_code, forms))
    counts, wrong = Counter(), []
    for shift in range(count):
        olds = forms[shift:] + forms[:shift]
        verdicts = bodies.proved(codes[shift:] + codes[:shift])
        for old, new, is_proved in zip(olds, forms, verdicts, strict=True):
            counts["pairs"] += 1
            if is_proved and old != new:
                counts["proved, and different"] += 1
                wrong += filter(None, [counterexample(old, new, assume)])
    _behaviours.cache_clear()
    return counts, wrong


def main(count, first=0, stop=None):
    totals = Counter()
    for skeleton, assume in SKELETONS[first:stop]:
        with tempfile.TemporaryDirectory() as folder:
            counts, wrong = check_skeleton(skeleton, assume, count, Path(folder))
        counts["WRONGLY PROVED"] = len(wrong)
        print(f"{skeleton!r} {' '.join(assume)}: {dict(counts)}", *wrong[:5], sep="\n", flush=True)
        totals.update(counts)
    print(dict(totals))
    return bool(totals["WRONGLY PROVED"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
