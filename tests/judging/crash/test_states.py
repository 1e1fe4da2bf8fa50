import pytest

from bento.judging.crash.diagnosis.shrink import shrink
from bento.judging.crash.exploring import sampling
from bento.judging.crash.exploring.states import select_states
from bento.judging.crash.judges.rejection import Rejection
from bento.judging.crash.storage.images import ImageFolder
from bento.judging.crash.storage.timeline import State, Timeline
from bento.judging.model import crash_states
from bento.running.events import Event, Flag, Frame, Kind
from tests.judging.crash.synthetic import as_model_state, events_of, random_program, recording_of


def images(recording, chosen, folder):
    shown = ImageFolder(recording, folder / "images")
    found = []
    for state in chosen:
        shown.show(state)
        found.append(as_model_state(shown.image, shown.output))
    shown.close()
    return found


def count(events, folder):
    return Timeline(recording_of(events, folder)).state_count[0]


@pytest.mark.parametrize("reading", ["px86", "per-word"])
def test_images_equal_the_models_crash_states(tmp_path_factory, reading):
    for seed in range(100):
        program, folder = random_program(seed), tmp_path_factory.mktemp("run")
        timeline = Timeline(recording_of(program, folder), reading)
        selection = select_states(timeline, 10_000, 0)
        expected = crash_states(program, reading)
        assert selection.exhaustive
        assert sorted(images(timeline.recording, selection.states, folder)) == sorted(expected)
        assert timeline.state_count[0] == len(expected), program


def test_samples_are_distinct_crash_states_of_the_model(tmp_path_factory):
    for seed in range(40):
        program, folder = random_program(seed, length=11), tmp_path_factory.mktemp("run")
        timeline = Timeline(recording_of(program, folder))
        budget = timeline.state_count[0] - 1
        selection = select_states(timeline, budget, seed)
        found = images(timeline.recording, selection.states, folder)
        assert not selection.exhaustive
        assert 0 < len(set(found)) == len(found) <= budget
        assert set(found) <= crash_states(program), program


def test_an_edit_adds_exactly_the_states_that_the_model_gains(tmp_path_factory):
    gains = 0
    for seed in range(100):
        steps, folder = random_program(seed).split("; "), tmp_path_factory.mktemp("run")
        barriers = [at for at, step in enumerate(steps) if "=" not in step]
        recording = recording_of("; ".join(steps), folder)
        before = crash_states("; ".join(steps))
        for at in barriers:
            edited = Timeline(recording, edits={Frame(1, at + 1): None})
            new = select_states(edited, 10_000, 0, beyond=Timeline(recording)).states
            gained = crash_states("; ".join(steps[:at] + steps[at + 1 :])) - before
            assert set(images(recording, new, folder / str(at))) == gained
            gains += bool(gained)
    assert gains > 50


def test_duplicate_images_are_skipped(tmp_path):
    timeline = Timeline(recording_of("a=1; FL a; a=0; FL a; a=1; a=1; b=0", tmp_path))
    assert len(select_states(timeline, 100, 0).states) == 2


def test_a_wide_store_tears_at_aligned_words(tmp_path):
    assert count([Event(Kind.STORE, 0, 1, 1, 4, data=b"x" * 16)], tmp_path) == 4


def test_a_store_across_two_lines_tears_either_way(tmp_path):
    assert count([Event(Kind.STORE, 0, 1, 1, 60, data=b"x" * 8)], tmp_path) == 4


def test_a_string_store_persists_in_any_order(tmp_path):
    assert count([Event(Kind.STORE, 0, 1, 1, flags=Flag.STRING, data=b"x" * 32)], tmp_path) == 16


def test_a_fence_completes_only_its_own_threads_flushes(tmp_path):
    store, flush, fence, mark = events_of("a=1; WB a; SF; b=1")
    assert count([store, flush, fence, mark], tmp_path) == 3
    assert count([store, flush, fence._replace(thread=1), mark], tmp_path) == 4


def test_msync_persists_only_its_range(tmp_path):
    first, second, mark = events_of("a=1; b=1; c=1")
    assert count([first, second, Event(Kind.MSYNC, 0, 1, 1, 0, 4096), mark], tmp_path) == 6


def test_a_sample_is_seeded_and_covers_every_site_first(tmp_path):
    common = [e for n in range(1, 300) for e in events_of(f"a={n}; b={n}; WB a; WB b; SF")]
    rare = Event(Kind.STORE, 0, 6, 1, 8192, data=b"rare")
    flush = Event(Kind.CLFLUSH, 0, 7, 1, 8192)
    timeline = Timeline(recording_of([*common[:700], rare, flush, *common[700:]], tmp_path))
    chosen = select_states(timeline, 3, seed=1)
    sites = {timeline.recording.writes[index].site for s in chosen.states for index in s.lost}
    assert sites == {1, 2, 6}
    assert chosen.paths_covered == chosen.paths
    assert select_states(timeline, 1, seed=1).paths_covered < chosen.paths
    assert select_states(timeline, 50, 1) == select_states(timeline, 50, 1)
    assert select_states(timeline, 50, 1) != select_states(timeline, 50, 2)


def test_shrinking_leaves_one_lost_write_and_the_earliest_crash(tmp_path):
    recording = recording_of("a=1; a2=2; b=3; b2=4; c=5; d=6; a3=7; d2=8", tmp_path)

    def mark_without_data(state):
        kept = set(range(recording.writes_before(state.step))) - set(state.lost)
        return Rejection("", "") if 4 in kept and 3 not in kept else None

    failing = State(recording.steps, (0, 1, 2, 3, 5, 6, 7))
    assert shrink(Timeline(recording), failing, mark_without_data) == State(5, (3,))


def test_a_sample_of_a_large_unflushed_copy_stays_small(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_EFFORT", 10_000)
    copy = Event(Kind.STORE, 0, 1, 1, flags=Flag.STRING, data=b"x" * 32768)
    timeline = Timeline(recording_of([copy], tmp_path, 32768))
    chosen = select_states(timeline, 200, 0)
    assert (len(chosen.states), chosen.existing) == (200, 2**4096)
    assert 4096 in (len(state.lost) + 1 for state in chosen.states)
    assert sum(len(state.lost) for state in chosen.states) < 50_000


def test_shrinking_does_not_wait_for_many_time_outs(tmp_path):
    recording = recording_of("; ".join(f"a={value}" for value in range(1, 200)), tmp_path)
    asked = []

    def hang(state):
        asked.append(state)
        return Rejection("", "", timed_out=True, waited=10)

    assert shrink(Timeline(recording), State(recording.steps), hang) == asked[-1]
    assert len(asked) == 4


def test_a_store_that_waits_longer_than_its_like_is_sampled_early(tmp_path):
    events = []
    for count in range(1, 500):
        entry, flush, *commit = events_of(f"a={count}; FL a; b={count}; FL b")
        events += [entry, *commit] if count == 333 else [entry, flush, *commit]
    timeline = Timeline(recording_of(events, tmp_path))
    late = 2 * 332
    assert any(
        late in state.lost and timeline.recording.writes_before(state.step) > late + 1
        for state in select_states(timeline, 10, 0).states
    )


def test_a_fence_after_streaming_is_noted(tmp_path):
    store, fence = events_of("nt a=1; SF")
    events = [store, fence._replace(flags=Flag.NON_TEMPORAL)]
    recording = recording_of(events, tmp_path)
    assert recording.after_streaming == {2}
