"""Random file calls in a view, against a plain run on a copy.

python -m tests.running.launch.random_calls FIRST COUNT [FOLDER]
"""

import os
import sys
from pathlib import Path

from bento.running.launch import Launch, View, run
from bento.support.scratch import scratch_folder
from tests import tools

_SEQUENCES_A_LAUNCH = 500
# The calls may climb a few folders above their root.
_PADDING = "p/" * 6


class ViewWithout(View):
    """One system call has no handler."""

    def __init__(self, call: str) -> None:
        super().__init__()
        self._call = call

    def supervisor_options(self) -> list[str]:
        return [*super().supervisor_options(), f"-u{self._call}"]


def build_program(folder: Path) -> Path:
    source = Path(__file__).parent / "programs/file_calls.c"
    return tools.compile_program(folder / "file_calls", "-O1", source)


def state_of(folder: Path) -> dict[str, object]:
    """Any change of a file, even of its flags or extended attributes, moves its ctime."""
    return {
        path: (status.st_ino, status.st_mode, status.st_size, status.st_ctime_ns)
        for parent, folders, files in os.walk(folder)
        for path in (os.path.join(parent, name) for name in (".", *folders, *files))
        for status in [os.lstat(path)]
    }


def transcripts(program: Path, folder: Path, seeds: range, view: View | None) -> list[str]:
    """What each sequence printed. With a view, checks that the real tree is unchanged."""
    with scratch_folder(folder) as scratch:
        tree, output = scratch / "tree", scratch / "output"
        (tree / _PADDING).mkdir(parents=True)
        words = [str(tree / _PADDING), str(seeds.start), str(len(seeds))]
        tools.run(program, "build", *words)
        before = view and state_of(tree)
        with output.open("wb") as stdout:
            ending = run(Launch([program, "run", *words], cwd=tree, view=view, stdout=stdout))
        assert ending.status == 0
        assert not view or state_of(tree) == before, "the real tree has changed"
        return output.read_text().replace(str(tree), "").split("\n\n")[1:]


def differences(program: Path, folder: Path, seeds: range) -> list[str]:
    with View() as view:
        seen = transcripts(program, folder, seeds, view)
    found = []
    for ours, plain in zip(seen, transcripts(program, folder, seeds, None), strict=True):
        lines = zip(ours.split("\n"), plain.split("\n"), strict=False)
        if ours != plain:
            got, wanted = next((pair for pair in lines if pair[0] != pair[1]), (ours, plain))
            found.append(f"{ours.split(' chdir')[0]}\n  view:  {got}\n  plain: {wanted}")
    return found


def main(first: str, count: str, parent: str | None = None) -> int:
    seeds, failures = range(int(first), int(first) + int(count)), 0
    with scratch_folder() as tools_folder, scratch_folder(parent) as folder:
        program = build_program(tools_folder)
        for start in range(0, len(seeds), _SEQUENCES_A_LAUNCH):
            for text in differences(program, folder, seeds[start : start + _SEQUENCES_A_LAUNCH]):
                failures += 1
                print(text, flush=True)
    print(f"{len(seeds)} sequences, {failures} differ")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
