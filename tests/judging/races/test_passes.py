"""Loads are judged a bounded number at a time, and where the passes are cut must not matter."""

import pytest

from bento.judging.crash import Timeline, Workload
from bento.judging.crash.workload import RaceRun
from bento.judging.races import accesses as accesses_module
from bento.judging.races import hosts
from bento.judging.races.accesses import Accesses, Loads
from bento.judging.races.messages import Messages
from bento.judging.races.runs import Runs
from bento.judging.races.schedule import Schedule, executions, holdable_writes
from bento.judging.races.sources import Sources
from bento.judging.races.unpersisted import UnpersistedReads


def runs_of(*command):
    return Runs(Workload([*map(str, command)], None, races=RaceRun()))


def findings(finder, accesses, rows):
    loads = Loads.joined(list(accesses.loads()))
    for start in range(0, len(loads), rows):
        finder.add(loads[slice(start, start + rows)])
    return finder.finish()


@pytest.mark.parametrize("form", ["racy", "right"])
def test_a_reader_that_tries_again_in_the_next_pass(programs, form):
    runs, sources = runs_of(programs("seeded"), "sequence", form, "pool"), Sources()
    with runs.record() as (recording, _):
        first = Accesses(recording)
        schedule, keys = Schedule(0, first), sources.of(first).keys
        counts = executions(first, holdable_writes(first, Timeline(recording).last_unsafe))
        schedule.note({keys[site]: count for site, count in counts.items()})
    with runs.record(schedule.next_holds(schedule.counts)) as (recording, _):
        accesses, timeline = Accesses(recording), Timeline(recording)
        whole, cut = (
            findings(UnpersistedReads(accesses, sources.of(accesses), timeline), accesses, rows)
            for rows in (1 << 30, 3)
        )
    assert {read.load_site for read in cut} == {read.load_site for read in whole}
    assert form == "racy" or not whole


@pytest.mark.parametrize(("fault", "count"), [("", 0), ("invalidate-message", 1)])
def test_hosts_keep_their_order_of_events(programs, monkeypatch, fault, count):
    monkeypatch.setattr(hosts, "_STEPS_PER_PASS", 5)
    monkeypatch.setattr(accesses_module, "_ROWS_PER_PASS", 4)
    with runs_of(programs("queue"), "pool", "pipe", fault).record() as (recording, _):
        accesses = Accesses(recording)
        finder = hosts.Hosts(accesses, Sources().of(accesses), Messages(recording))
        assert len(findings(finder, accesses, 7)) == count
