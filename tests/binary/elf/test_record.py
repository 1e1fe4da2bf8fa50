import lzma
from pathlib import Path

import pytest

import bento
from bento.binary.elf import load_image, read_record

SAMPLE = Path(__file__).parent / "samples" / "record-1.xz"


def sample(tmp_path, old=b"", new=b""):
    path = tmp_path / "patched"
    path.write_bytes(lzma.decompress(SAMPLE.read_bytes()).replace(old, new))
    return path


def test_format_1_opens(tmp_path):
    path = sample(tmp_path)
    record = read_record(load_image(path))
    assert (record.version, record.rules, record.requires) == ("0.1.0", "safe", ["clwb"])
    assert record.sites == [{"address": 0x401000, "kind": "clflush", "action": "rewritten"}]
    (flush,) = [site for site in bento.scan(path).sites if site.kind == "clwb"]
    assert record.origin_of(flush.address) == 0x401000


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"format":1', b'"format":3', "a newer bento"),
        (b'"moved":', b'"mover":', "cannot be read"),
        (b'"rules":"safe"', b'"rules":123456', "cannot be read"),
    ],
)
def test_a_newer_or_damaged_record_is_refused(tmp_path, old, new, cause):
    with pytest.raises(bento.BentoError, match=cause):
        bento.scan(sample(tmp_path, old, new))
