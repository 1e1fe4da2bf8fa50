"""Running the targets, and the answers that they should give."""

from bench.ycsb.crash_script import write_script
from tests.tools import BUILD, run

INDEXES = ["levelhash", "fastfair", "woart"]
VARIANTS = ["levelhash-optimized", "levelhash-ff", "levelhash-sff", "fastfair-unaware"]


def target(name):
    return BUILD / "targets" / name


def answers(program, pool, steps, *options):
    script = write_script(pool.with_suffix(".script"), steps)
    return run(program, "run", *options, pool, script).stdout.splitlines()


def reference_answers(pairs, steps):
    """Apply the steps to the dictionary `pairs`."""
    lines = []
    for verb, key, *argument in steps:
        if verb == "put":
            pairs[key] = argument[0]
            lines.append("ok")
        elif verb == "get":
            lines.append(str(pairs.get(key, "missing")))
        elif verb == "remove":
            lines.append("missing" if pairs.pop(key, None) is None else "ok")
        else:
            keys = sorted(each for each in pairs if each >= key)[: argument[0]]
            lines.append(" ".join(f"{each}={pairs[each]}" for each in keys))
    return lines
