"""Seeds bugs in the targets, and counts those that get exactly one report, at the right line.

python -m tests.judging.crash.seeded_bugs [NAME...]    the bugs whose names hold any NAME
python -m tests.judging.crash.seeded_bugs --clean 20   the unchanged targets, with 20 seeds
"""

import argparse
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import bento
from bench.ycsb.crash_script import crash_steps, write_script
from bento.judging.crash import Failure, Sampling, crash_test, recorded
from bento.support.scratch import scratch_folder
from bento.surface.commands.crashtest import workload_of
from tests.tools import BUILD, ROOT, run

SOURCES = {
    "levelhash": "levelhash.c",
    "fastfair": "fastfair.c",
    "woart": "woart.c",
    "fptree": "fp_tree/tree.cpp",
}
_UNFENCED = "flush_range({}, {});"
_SHIFT = "shift_word(&entries[i]."


@dataclass(frozen=True)
class Bug:
    """With clwb and sfence, so that a fence matters. An edit keeps the lines' numbers."""

    name: str
    sound: str
    broken: str
    right_lines: tuple[str, ...]  # text on each line that stores what the edit leaves unpersisted

    @property
    def index(self) -> str:
        return self.name.partition("-")[0]


def _uncommitted(name: str, call: str, right: str | None = None) -> Bug:
    """A commit that loses its flush and fence."""
    return Bug(name, call, "store" + call[call.index("(") :], (right or call[call.index("(") :],))


BUGS = [
    Bug(
        "levelhash-levels-flush", "persist_draft(draft, sizeof *draft);", "", ("*draft = (struct",)
    ),
    Bug(
        "levelhash-levels-fence",
        "persist_draft(draft, sizeof *draft);",
        _UNFENCED.format("draft", "sizeof *draft"),
        ("*draft = (struct",),
    ),
    Bug(
        "levelhash-levels-late",
        "persist_draft(draft, sizeof *draft);\n    commit_word(&kv->heap.header->root, block);",
        "commit_word(&kv->heap.header->root, block);\n    persist_draft(draft, sizeof *draft);",
        ("*draft = (struct",),
    ),
    _uncommitted("levelhash-root-flush", "commit_word(&kv->heap.header->root, block);"),
    _uncommitted("levelhash-clear-flush", "commit_word(&bucket->tokens, bucket->tokens &"),
    Bug(
        "levelhash-pair-fence",
        "persist_word(&bucket->tokens);",
        "flush_word(&bucket->tokens);",
        ("store(&draft->key", "store(&draft->value", "store(&bucket->tokens"),
    ),
    Bug("fastfair-insert-shift", "starts_line(&entries[i]))", "false)", (_SHIFT,)),
    Bug(
        "fastfair-remove-shift",
        ".value, starts_line(&entries[i + 1]))",
        ".value, false)",
        (_SHIFT,),
    ),
    _uncommitted(
        "fastfair-insert-flush", "commit(&entries[place].key, pair.key);", "(&entries[place]."
    ),
    _uncommitted("fastfair-update-flush", "commit(&entry->value, value);"),
    _uncommitted("fastfair-sibling-flush", "commit(&node->sibling, block);"),
    _uncommitted("fastfair-root-flush", "commit(&kv->heap.header->root, block);"),
    Bug(
        "fastfair-node-flush",
        "persist_draft(node_at(kv, block), sizeof *content);",
        "",
        ("= *content;",),
    ),
    Bug(
        "fastfair-node-fence",
        "persist_draft(node_at(kv, block), sizeof *content);",
        _UNFENCED.format("node_at(kv, block)", "sizeof *content"),
        ("= *content;",),
    ),
    Bug(
        "fastfair-merge-flush",
        "persist_draft(tail, (moved + 1) * sizeof *tail);",
        "",
        ("tail[i] =", "store(&tail[0]"),
    ),
    Bug("woart-leaf-flush", "write_back(leaf, sizeof *leaf);", "", ("block + LEAF) =",)),
    Bug(
        "woart-draft-flush",
        "write_back(draft, bytes);",
        ";",
        ("store(link.pointer", "*link.word =", "node->header =", "memset(", "n16.bytes[place]"),
    ),
    Bug(
        "woart-draft-fence",
        "fence();\n    commit_word(word, value);",
        "\n    commit_word(word, value);",
        ("store(link.pointer", "*link.word =", "node->header =", "memset(", "block + LEAF) ="),
    ),
    _uncommitted(
        "woart-publish-flush", "commit_word(word, value);\n}\n\n/* Puts", "(word, value);"
    ),
    _uncommitted("woart-update-flush", "commit_word(&pair->value, value);"),
    _uncommitted("woart-join-flush", "commit_word(trail.parent, other);"),
    Bug(
        "fptree-pair-flush",
        "persist_draft(&node->pairs[slot], sizeof(kv_pair));",
        "",
        ("node->pairs[slot] =",),
    ),
    Bug(
        "fptree-pair-late",
        "persist_draft(&node->pairs[slot], sizeof(kv_pair));\n    node->publish(slot);",
        "node->publish(slot);\n    persist_draft(&node->pairs[slot], sizeof(kv_pair));",
        ("node->pairs[slot] =",),
    ),
    Bug("fptree-split-flush", "persist_draft(upper, split::upper_bytes);", "", ("draft->",)),
    _uncommitted("fptree-remove-flush", "commit(&node->used, rest);"),
]


def build(bug: Bug, folder: Path) -> Path:
    sources = ROOT / "targets"
    original = sources / SOURCES[bug.index]
    text = original.read_text()
    assert text.count(bug.sound) == 1, f"{bug.name}: its code has changed"
    (source := folder / original.name).write_text(text.replace(bug.sound, bug.broken))
    own = "fptree_inner" if bug.index == "fptree" else "targets_index"
    objects = [
        path
        for name in ("targets_driver", "targets_file_pool", own)
        for path in (BUILD / "targets").glob(f"**/{name}.dir/**/*.o")
    ]
    compiler = ["g++", "-std=c++20"] if source.suffix == ".cpp" else ["gcc"]
    options = ["-g", "-O2", '-DFLUSH="clwb"', '-DFENCE="sfence"']
    includes = [f"-I{sources}/common", f"-I{original.parent}"]
    run(*compiler, *options, *includes, source, *objects, "-o", folder / bug.index)
    return folder / bug.index


def write_workload(folder: Path) -> Path:
    """It reads everything back when the index is full, and at the end."""
    steps = crash_steps(70)
    gets = [("get", key) for key in dict.fromkeys(step[1] for step in steps)]
    return write_script(folder / "script", [*steps[:-71], *gets, *steps[-71:], *gets])


def is_right(failure: Failure, right_lines: tuple[str, ...]) -> bool:
    places = failure.cause.place, *failure.cause.callers
    frames = (place.own_frame for place in places if place.own_frame.line)
    lines = (Path(file).read_text().splitlines()[line - 1] for _, file, line in frames)
    return any(right in line for line in lines for right in right_lines)


def try_bug(bug: Bug, folder: Path, budget: int) -> str:
    command = [build(bug, folder), "shell", "--keys", "200", folder / "pool"]
    script, kept = write_workload(folder), folder / "kept"
    failures = bento.crashtest(command, script=script, all=True, budget=budget, keep=kept).failures
    shutil.rmtree(kept, ignore_errors=True)
    is_placed = all(is_right(failure, bug.right_lines) for failure in failures)
    verdict = {0: "missed", 1: "right" if is_placed else "misplaced"}.get(len(failures), "repeated")
    print(
        f"{bug.name}: {verdict}",
        *(f"  {f.cause.kind}: {f.cause.summary}" for f in failures),
        sep="\n",
        flush=True,
    )
    return verdict


def false_reports(index: str, folder: Path, budget: int, seeds: int) -> int:
    command = [BUILD / f"targets/{index}", "shell", "--keys", "200", folder / "pool"]
    with recorded(workload_of(command, None, script=write_workload(folder)), None) as oracle:
        samplings = (Sampling(budget, seed, "px86", None) for seed in range(seeds))
        count = sum(len(crash_test(oracle, each, folder / "kept")[1]) for each in samplings)
    print(f"{index}: {count} false reports in {seeds} seeds", flush=True)
    return count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--clean", type=int, metavar="SEEDS")
    parser.add_argument("--budget", type=int, default=200)
    options = parser.parse_args()
    with scratch_folder() as folder:
        if options.clean:
            counts = [
                false_reports(each, folder, options.budget, options.clean) for each in SOURCES
            ]
            return int(any(counts))
        chosen = [bug for bug in BUGS if any(name in bug.name for name in options.names)]
        verdicts = [try_bug(bug, folder, options.budget) for bug in chosen]
    print(f"{verdicts.count('right')} of {len(verdicts)} got one report, at the right line")
    return int(verdicts.count("right") < 0.9 * len(verdicts))


if __name__ == "__main__":
    sys.exit(main())
