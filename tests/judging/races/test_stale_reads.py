import pytest

import bento
from tests.judging.races.seeded_races import line_of, lines, marked


def found(*command, budget=1):
    result = bento.races(command, memory="non-coherent", budget=budget)
    assert result.notes == ["locked instructions are taken as coherent"]
    assert result.pairs_tried == result.pairs > 0
    return [(race.kind, lines(race)) for race in result.races]


@pytest.mark.parametrize("signal", ["poll", "pipe"])
def test_a_whole_queue_passes(programs, signal):
    assert found(programs("queue"), "pool", signal) == []


@pytest.mark.parametrize("field", ["message", "tail", "head"])
@pytest.mark.parametrize(
    ("flush", "kind"),
    [("write-back", "missing-write-back"), ("invalidate", "missing-invalidation")],
)
def test_each_flush_of_a_queue_is_missed(programs, flush, kind, field):
    reports = found(programs("queue"), "pool", "pipe", f"{flush}-{field}")
    assert reports == [(kind, marked("queue", field))]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("write-back-message", "missing-write-back"), ("clwb", "missing-invalidation")],
)
def test_an_index_in_memory_tells_of_the_message(programs, fault, kind):
    assert found(programs("queue"), "pool", "poll", fault) == [(kind, marked("queue", "message"))]


def test_a_flag_that_is_only_polled_may_be_late(programs):
    assert found(programs("queue"), "pool", "poll", "invalidate-tail") == []


def test_two_hosts_must_not_write_one_line(programs):
    reports = found(programs("queue"), "pool", "poll", "one-line", budget=None)
    stores = {line_of("queue", "store", name) for name in ("head", "tail")}
    assert [set(places) for kind, places in reports if kind == "shared-line"] == [stores]


@pytest.mark.parametrize(
    "channel", ["pipe", "socketpair", "unix", "datagrams", "tcp", "udp", "close", "wait"]
)
def test_each_channel_tells_of_what_came_before_it(programs, channel):
    handover, places = programs("handover"), marked("handover", "value")
    assert found(handover, "pool", channel, "late-write-back") == [("missing-write-back", places)]


def test_a_process_knows_of_the_writer_that_its_parent_had_waited_for(programs):
    command = programs("handover"), "pool", "successor"
    assert found(*command, "late-write-back") == [
        ("missing-write-back", marked("handover", "value"))
    ]
    assert found(*command, "early-invalidation") == []  # its cache starts empty


@pytest.mark.parametrize("scene", ["prepared", "vouched"])
def test_a_new_process_need_not_invalidate_what_had_reached_memory(programs, scene):
    assert found(programs("newborn"), "pool", scene) == []


def test_a_new_process_knows_nothing_from_another_that_forks_too(programs):
    assert found(programs("newborn"), "pool", "cousins") == []


def test_a_new_process_must_invalidate_what_came_after_it(programs):
    reports = found(programs("newborn"), "pool", "late")
    assert reports == [("missing-invalidation", marked("newborn", "value"))]


def test_a_store_that_repeats_some_bytes_does_not_hide_their_change(programs):
    reports = found(programs("handover"), "pool", "rewritten", "late-write-back")
    assert reports == [("missing-write-back", marked("handover", "value"))]


@pytest.mark.parametrize("form", ["right", "locked"])
def test_a_right_handover_passes(programs, form):
    assert found(programs("handover"), "pool", "pipe", form) == []


def test_a_reader_may_map_the_users_pool_before_it_is_written(programs, tmp_path):
    (tmp_path / "pool").write_bytes(bytes(4096))
    assert found(programs("handover"), "pool", "pipe", "right") == []
    assert (tmp_path / "pool").read_bytes() == bytes(4096)


def test_an_invalidation_before_the_event_is_too_early(programs):
    reports = found(programs("handover"), "pool", "wait", "early-invalidation")
    assert reports == [("missing-invalidation", marked("handover", "value"))]


def test_a_store_to_a_stale_line_undoes_its_neighbour(programs):
    stores = tuple(line_of("handover", "store", name) for name in ("value", "neighbour"))
    reports = found(programs("handover"), "pool", "pipe", "stale-store")
    assert reports == [("missing-invalidation", stores)]


@pytest.mark.parametrize("cpu", ["intel", "amd"])
def test_patch_leaves_a_right_program_right(programs, tmp_path, cpu):
    bento.patch(programs("queue"), tmp_path / "patched", cpu=cpu)
    assert found(tmp_path / "patched", "pool", "pipe") == []
