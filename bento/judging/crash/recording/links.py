"""Which names lead to which files, when a crash keeps only some of the changes to folders.

A *link* is one entry of a folder, which keeps its identity when it is renamed. It has the name that
the last of its kept changes gave it. A file is never overwritten by accident: where two links would
share a name, the one that came first has moved on, as it did in the run.
"""

from bisect import bisect_left
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from bento.judging.crash.recording.inodes import Change, Inode, Name
from bento.running.events import Kind


class _Stop(NamedTuple):
    """One of the names that a link has in turn."""

    change: int  # that gives it, or -1
    name: Name | None
    follows_only: bool = False  # the change affects the link only if that is at its previous stop


class Links:
    def __init__(self, initial: Mapping[Name, Inode | None], changes: Sequence[Change]) -> None:
        self._inodes: list[Inode] = []
        self._routes: list[list[_Stop]] = []
        self._moves: dict[int, list[tuple[int, int]]] = {}  # links and their stops, by change
        current = {
            name: self._new_link(inode, _Stop(-1, name)) for name, inode in initial.items() if inode
        }
        self._first = dict.fromkeys(current.values(), 0)
        for index, change in enumerate(changes):
            if change.names:
                self._follow(index, change, current)
        self._indexes = list(self._moves)
        self._folders = {inode: n for n, inode in enumerate(self._inodes) if inode.is_folder}

    def entries(self, count: int, lost: Container[int]) -> dict[Name, Inode]:
        """After the first `count` changes, but for those that are lost."""
        at, routes = dict(self._first), self._routes
        for index in self._indexes[: bisect_left(self._indexes, count)]:
            for link, number in () if index in lost else self._moves[index]:
                stop = routes[link][number]
                if not stop.follows_only or (link in at and (stop.name or at[link] == number - 1)):
                    at[link] = number
        holders: dict[Name, int] = {}
        waiting = [link for link, number in at.items() if routes[link][number].name]
        while waiting:
            link = waiting.pop()
            arrival, name, _ = routes[link][at[link]]
            if name and (other := holders.setdefault(name, link)) != link:
                if routes[other][at[other]].change < arrival:
                    holders[name], link = link, other
                at[link] += 1
                waiting += [link, *self._make_folders(routes[link][at[link]].name, at)]
        return {name: self._inodes[link] for name, link in holders.items()}

    def _make_folders(self, name: Name | None, at: dict[int, int]) -> list[int]:
        made = []
        while name and (link := self._folders.get(name[0])) is not None and link not in at:
            made.append(link)
            at[link], name = 0, self._routes[link][0].name
        return made

    def _new_link(self, inode: Inode, first: _Stop) -> int:
        self._inodes.append(inode)
        self._routes.append([first])
        return len(self._routes) - 1

    def _follow(self, index: int, change: Change, current: dict[Name, int]) -> None:
        kind, moves = change.event.kind, self._moves.setdefault(index, [])
        (first, _), (last, inode) = change.names[0], change.names[-1]

        def move(link: int | None, name: Name | None, follows_only: bool = False) -> None:
            if link is not None:
                moves.append((link, len(self._routes[link])))
                self._routes[link].append(_Stop(index, name, follows_only))
                current.update({name: link} if name else {})

        mover, other = current.pop(first, None), current.pop(last, None)
        if kind == Kind.FILE_EXCHANGE:
            move(mover, last, follows_only=True)
            move(other, first, follows_only=True)
        elif kind == Kind.FILE_RENAME and mover is not None:
            move(other, None, follows_only=True)
            move(mover, last)
        else:
            move(mover, None)
            move(other, None)
            if inode:
                current[last] = self._new_link(inode, _Stop(index, last))
                moves.append((current[last], 0))
