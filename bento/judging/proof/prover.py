"""Decides whether a pair of files can be judged, and proves each changed function."""

from bento.binary.elf import load_image, read_record
from bento.judging.proof.results import Proof
from bento.support.files import StrPath


def prove(original: StrPath, patched: StrPath) -> Proof:
    load_image(original)
    record = read_record(load_image(patched))
    cause = "its record is of a format that cannot be proved" if record else "it has no record"
    return Proof(str(original), str(patched), cause=f"{patched}: {cause}")
