import numpy as np
import pytest

from bento.judging.findings import unpersisted
from bento.judging.findings.numbering import Numbering
from bento.running.events import Batch, Kind
from bento.support.sorting import stable_order


@pytest.mark.parametrize("step", [1, 1 << 40, 1 << 59], ids=["small", "packed", "too wide"])
@pytest.mark.parametrize("count", [0, 1, 1000])
def test_stable_order(step, count):
    keys = np.random.default_rng(0).integers(-9, 9, count) * step
    assert stable_order(keys).tolist() == np.argsort(keys, kind="stable").tolist()


def test_a_key_keeps_its_number_and_shares_it_with_none():
    random, numbering, known = np.random.default_rng(0), Numbering(), {}
    for size in random.integers(0, 300, 100):
        keys = np.unique(random.integers(0, 5000, size)) << 30
        for key, number in zip(keys.tolist(), numbering.of(keys).tolist(), strict=True):
            assert known.setdefault(key, number) == number
    assert sorted(known.values()) == list(range(numbering.count))


@pytest.mark.parametrize("rows_per_pass", [3, 1000])
def test_a_short_flush_is_seen_across_passes(tmp_path, monkeypatch, rows_per_pass):
    monkeypatch.setattr(unpersisted, "_ROWS_PER_PASS", rows_per_pass)
    stores = unpersisted.UnpersistedStores()
    # Eight bytes straddle two lines. The first is synced, and then flushed in a later pass.
    for events in [[(Kind.STORE, 60, 8), (Kind.MSYNC, 0, 64)], [(Kind.CLFLUSH, 0, 0)]]:
        kind, offset, size = np.array(events).T
        ones, flags = np.ones_like(kind), np.zeros_like(kind)
        stores.add(Batch(kind, ones, ones, ones, offset, size, flags, b""))
    assert stores.finish().short_flush.tolist() == [1]
