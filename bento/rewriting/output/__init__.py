"""Writes the patched ELF file: new segments, unwind tables, symbols, a build ID and the record."""

from bento.rewriting.output.pieces import Origin, Piece
from bento.rewriting.output.room import Room, find_room
from bento.rewriting.output.writer import Added, write_output, write_record

__all__ = ["Added", "Origin", "Piece", "Room", "find_room", "write_output", "write_record"]
