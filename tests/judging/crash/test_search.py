from contextlib import closing
from types import SimpleNamespace

from bento.editing.minimize.search import Candidate, Search, Subject
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.judges.rejection import Patience, Rejection
from bento.judging.model import crash_states
from bento.running.events import Kind
from tests.judging.crash.synthetic import KINDS, as_model_state, random_program, recording_of

SPELLINGS = {None: ""} | {kind: name for name, kind in KINDS.items()}


class OnlyThese:
    def __init__(self, states):
        self.states, self.patience = states, Patience(10)

    def start(self, image, output, view):
        def check(seconds, cancel):
            return None if as_model_state(image, output) in self.states else Rejection("no", "")

        return SimpleNamespace(check=check, close=lambda: None)


def search(program, allowed, folder, budget=10_000, executed=None):
    candidates = [
        Candidate(address, KINDS[step[:2]], (executed or {}).get(address, 1))
        for address, step in enumerate(program.split("; "), 1)
        if step[:2] in KINDS
    ]
    with closing(Oracle(recording_of(program, folder), OnlyThese(allowed), folder)) as oracle:
        return candidates, Search([Subject(oracle, 1)], "px86", budget, 0).run(candidates)


def edited(program, edits):
    steps = program.split("; ")
    for address, kind in edits.items():
        steps[address - 1] = SPELLINGS[kind] + steps[address - 1][2:] if kind is not None else ""
    return "; ".join(steps)


def test_the_model_agrees_that_the_result_is_sound_and_minimal(tmp_path_factory):
    kept = removed = 0
    for seed in range(40):
        program = random_program(seed)
        allowed = crash_states(program)
        candidates, decisions = search(program, allowed, tmp_path_factory.mktemp("run"))
        assert crash_states(edited(program, decisions.edits)) == allowed
        for address, kind, *_ in candidates:
            now = decisions.edits.get(address, kind)
            weaker = {Kind.CLFLUSH: Kind.CLWB, Kind.MFENCE: Kind.SFENCE}.get(now)
            if now is not None and address not in decisions.final:
                assert crash_states(edited(program, {**decisions.edits, address: weaker})) > allowed
                assert address in decisions.objections
            kept, removed = kept + (now is not None), removed + (now is None)
    assert min(kept, removed) > 20


def test_of_two_sites_that_cover_each_other_the_costlier_goes(tmp_path_factory):
    program = "a=1; WB a; WB a; SF; b=1"
    for costly in (2, 3):
        folder = tmp_path_factory.mktemp("run")
        _, decisions = search(program, crash_states(program), folder, executed={costly: 5})
        assert decisions.edits == {costly: None}


def test_an_edit_that_a_small_sample_let_through_is_taken_back(tmp_path):
    program = "a=1; FL a; b=1; b2=1; c=1"
    everything = crash_states("a=1; b=1; b2=1; c=1")
    for state in everything - crash_states(program):
        folder = tmp_path / "".join(name for name, _ in state)
        folder.mkdir()
        _, decisions = search(program, everything - {state}, folder, budget=len(everything))
        assert not decisions.edits


def test_a_failure_that_needs_no_edit_is_reported_as_such(tmp_path):
    _, decisions = search("a=1; SF; b=1", crash_states("a=1; FL a; b=1"), tmp_path)
    assert decisions.inherent.state.lost == (0,)


def test_the_flush_that_only_the_exit_follows_stays(tmp_path):
    program = "a=1; WB a; SF; b=1; WB b; SF"
    _, decisions = search(program, crash_states(program), tmp_path)
    assert (decisions.edits, decisions.final) == ({}, {5, 6})
