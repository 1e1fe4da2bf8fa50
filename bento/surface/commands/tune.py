"""`bento tune`: times the original and the sound candidates, and keeps the fastest."""

import hashlib
import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bento.binary.elf import load_image
from bento.judging.tuning.contest import ORIGINAL, Contest, Standing, Verdict
from bento.judging.tuning.runner import Runner
from bento.running.launch import Launch, Server, View, command_for, is_library
from bento.support.assumptions import (
    LINE_ORDER,
    SINGLE_THREADED,
    names_of,
    parse_assumptions,
)
from bento.support.errors import BentoError
from bento.support.files import StrPath, atomic_output, draft_in
from bento.support.progress import Progress
from bento.support.scratch import scratch_folder
from bento.support.timing import FEWEST_ROUNDS, Estimate
from bento.surface.commands.patch import patch

SCHEMA = 1
DEFAULT_ROUNDS = 11


@dataclass(frozen=True)
class TuneResult:
    binary: Path
    output: Path
    # "original", or the options of `bento patch` that made the output.
    chosen: str
    # Empty when patching changes nothing, so that nothing was run.
    candidates: list[Standing]
    # The best candidate's speed-up when it was measured a second time, if it was.
    speedup: Estimate | None
    outputs_compared: bool

    def to_json(self) -> dict[str, Any]:
        paths = {"binary": str(self.binary), "output": str(self.output)}
        return {"schema": SCHEMA, **asdict(self), **paths}


def tune(
    binary: StrPath,
    output: StrPath | None = None,
    arguments: Sequence[StrPath] = (),
    *,
    assume: Sequence[str] = (),
    force: bool = False,
    rounds: int = DEFAULT_ROUNDS,
    prepare: str | None = None,
    stdin: StrPath | None = None,
    server: Server | None = None,
    in_place: bool = False,
    progress: Progress = lambda done, total: None,
) -> TuneResult:
    """For a library, `arguments` is a whole command that uses it.

    The runs write to private copies of the user's files, or with `in_place`, to those themselves.
    """
    binary, output = Path(binary), Path(output or f"{binary}.bento")
    if rounds < FEWEST_ROUNDS:
        raise BentoError(f"at least {FEWEST_ROUNDS} rounds are needed to tell a gain from noise")
    library = is_library(load_image(binary))
    if library and not arguments:
        raise BentoError(f"{binary} is a library: give a command that uses it after --")
    if stdin and not Path(stdin).is_file():
        raise BentoError(f"{stdin} is not a regular file, which every run could read afresh")
    command, preparation = command_for(binary, arguments), _split(prepare)

    with ExitStack() as scratch:
        draft = scratch.enter_context(atomic_output(output))
        view = None if in_place else scratch.enter_context(View())
        launch = Launch(command, server=server, view=view)
        runner = Runner(launch, binary, preparation, Path(stdin) if stdin else None)
        # With no view, $ORIGIN and /proc/self/exe lead to the binary's other files only from there.
        folder = binary.resolve().parent
        if view or not os.access(folder, os.W_OK):
            folder = scratch.enter_context(scratch_folder())
        builds = _distinct_builds(
            binary, assume, force, lambda: scratch.enter_context(draft_in(folder))
        )
        verdict = Verdict(ORIGINAL, [], None, outputs_compared=False)
        if len(builds) > 1:
            runs = {name: partial(runner.run, build) for name, build in builds.items()}
            verdict = Contest(runs, rounds, progress).decide()
        shutil.copyfile(builds[verdict.winner], draft)
        shutil.copymode(builds[verdict.winner], draft)
    return TuneResult(
        binary,
        output,
        verdict.winner,
        verdict.standings,
        verdict.confirmation,
        verdict.outputs_compared,
    )


def _candidates(assume: Sequence[str]) -> Iterator[tuple[str, str, Sequence[str]]]:
    """Rules, CPU and assumptions. Each is sound under what the user has asserted."""
    given = parse_assumptions(assume)
    one_thread = given & {SINGLE_THREADED, LINE_ORDER}
    sets = [frozenset(), one_thread, *(one_thread | {each} for each in sorted(given)), given]
    for assumed in map(names_of, dict.fromkeys(sets)):
        yield from (("safe", cpu, assumed) for cpu in ("intel", "amd"))
        yield "overlap", "intel", assumed
    if one_thread:
        yield "paper", "intel", names_of(one_thread)


def _distinct_builds(
    binary: Path, assume: Sequence[str], force: bool, new_file: Callable[[], Path]
) -> dict[str, Path]:
    # The original runs from a copy too, so that all differ in nothing but their bytes.
    builds = {ORIGINAL: shutil.copyfile(binary, new_file())}
    builds[ORIGINAL].chmod(binary.stat().st_mode & 0o777)
    seen = {_code_digest(binary)}
    for rules, cpu, assumed in _candidates(assume):
        build = new_file()
        patch(binary, build, rules=rules, cpu=cpu, assume=assumed, force=force)
        if (digest := _code_digest(build)) not in seen:
            seen.add(digest)
            assumptions = "".join(f" --assume {each}" for each in assumed)
            builds[f"--rules {rules} --cpu {cpu}{assumptions}"] = build
    return builds


def _code_digest(path: Path) -> bytes:
    image, digest = load_image(path), hashlib.sha256()
    for start, end in image.code:
        digest.update(image.read(start, end - start))
    return digest.digest()


def _split(prepare: str | None) -> list[str]:
    try:
        return shlex.split(prepare or "")
    except ValueError as error:
        raise BentoError(f"cannot split --prepare into words: {error}") from error
