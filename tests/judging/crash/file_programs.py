"""Small programs of file calls, and two ways to list what a crash leaves of them.

A call is a tuple, such as ("write", "a", 0, b"x"), ("rename", "a", "d/b") or ("fsync", "d"). An
outcome is a frozenset of (path, bytes), with None for a folder. `brute_force` shares no code with
the model: it tries every subset of a program's effects against rules for pairs of them.
"""

import stat
from itertools import combinations, count
from pathlib import Path
from typing import NamedTuple

from bento.judging.crash.recording.file_events import FileEvent, Spool
from bento.judging.crash.recording.file_tree import Pages, tree_at
from bento.judging.crash.recording.files import FileHistory
from bento.judging.crash.storage.file_model import FileModel
from bento.running.events import Kind

ROOT = "/no such folder"
SECTOR, PAGE = 512, 4096
_SIMPLE = {
    "create": (Kind.FILE_CREATE, stat.S_IFREG | 0o644),
    "mkdir": (Kind.FOLDER_CREATE, stat.S_IFDIR | 0o755),
    "unlink": (Kind.FILE_REMOVE, 0),
    "rmdir": (Kind.FILE_REMOVE, 0),
    "fsync": (Kind.FILE_SYNC, 0),
    "fdatasync": (Kind.FILE_SYNC, 0),
}
_TWO_PATHS = {"rename": Kind.FILE_RENAME, "link": Kind.FILE_LINK, "exchange": Kind.FILE_EXCHANGE}


def history_of(calls):
    spool, steps, events = Spool(), count(), []

    def add(kind, path, *rest, **more):
        path = f"{ROOT}/{path}".removesuffix("/.") if path else ""
        events.append(
            FileEvent(next(steps), kind, 0, len(events) + 1, path, *rest, call="x", **more)
        )

    for name, *arguments in calls:
        if name in _SIMPLE:
            add(_SIMPLE[name][0], arguments[0], _SIMPLE[name][1])
        elif name in _TWO_PATHS:
            add(_TWO_PATHS[name], arguments[0], new_path=f"{ROOT}/{arguments[1]}")
        elif name == "truncate":
            add(Kind.FILE_RESIZE, *arguments)
        elif name == "sync":
            add(Kind.SYNC_ALL, "")
        elif name != "write back":
            path, offset, content = arguments
            add(Kind.FILE_WRITE, path, offset, len(content), source=spool.add(content))
            if name == "dsync":
                add(Kind.FILE_SYNC, path, offset, len(content))
    spool.flush()
    return FileHistory(events, spool), len(events)


def content_of(pages, version):
    lost = dict(version.dropped)
    return b"".join(pages.page(version, n, lost) for n in range(-(-version.length // PAGE)))


def each_outcome(calls, file_system):
    history, end = history_of(calls)
    pages = Pages(history)
    for dropped in FileModel(history, end, file_system).losses(end):
        yield frozenset(
            (path[len(ROOT) + 1 :], None if v.inode.is_folder else content_of(pages, v))
            for path, v in tree_at(history, end, dropped).items()
            if path != ROOT
        )


def outcomes(calls, file_system):
    return set(each_outcome(calls, file_system))


def outcome_in(folder):
    paths = Path(folder).rglob("*")
    return frozenset(
        (str(p.relative_to(folder)), None if p.is_dir() else p.read_bytes()) for p in paths
    )


def random_program(rng, length, with_write_back=False):
    """It starts from a synced file, and ends where the crash comes."""
    calls = [("create", "a"), ("write", "a", 0, b"0" * rng.choice([9, 600, 4200])), ("sync",)]
    files, folders = {"a": [len(calls[1][3])]}, ["."]
    verbs = "create create write write write dsync truncate rename rename link unlink mkdir rmdir"
    verbs += " exchange fsync fsync fdatasync folder" + " back back" * with_write_back
    while len(calls) < 3 + length:
        verb, old = rng.choice(verbs.split()), rng.choice([*files] or [""])
        new = f"{rng.choice(folders)}/{rng.choice('abc')}".removeprefix("./")
        if verb == "create" and new not in files:
            files[new] = [0]
            calls.append((verb, new))
        elif verb == "mkdir" and "d" not in folders:
            calls.append((verb, "d"))
            folders.append("d")
        elif verb == "rmdir" and "d" in folders and not any("/" in path for path in files):
            calls.append((verb, folders.pop()))
        elif verb == "folder":
            calls.append(("fsync", rng.choice(folders)))
        elif not old:
            continue
        elif verb in ("write", "dsync"):
            end = files[old][0]
            offset = rng.choice([0, end, end, max(end - 300, 0), end + 100])
            content = bytes([64 + len(calls)]) * rng.choice([5, 5, 520])
            files[old][0] = max(end, offset + len(content))
            calls.append((verb, old, offset, content))
        elif verb == "truncate":
            size = files[old][0]
            files[old][0] = rng.choice([0, 0, max(size - 200, 0), size + 700])
            calls.append((verb, old, files[old][0]))
        elif verb == "rename" and files.get(new) is not files[old]:
            files[new] = files.pop(old)
            calls.append((verb, old, new))
        elif verb == "exchange" and files.get(new, files[old]) is not files[old]:
            files[new], files[old] = files[old], files[new]
            calls.append((verb, old, new))
        elif verb == "link" and new not in files:
            files[new] = files[old]
            calls.append((verb, old, new))
        elif verb == "unlink":
            del files[old]
            calls.append((verb, old))
        elif verb in ("fsync", "fdatasync", "back"):
            calls.append(("write back" if verb == "back" else verb, old))
    return calls


class _Effect(NamedTuple):
    time: int
    kind: str  # "sector", "length", "cut" or "names"
    node: int
    at: int = 0  # an offset, or a length
    content: bytes = b""
    names: tuple = ()  # ((folder, name), node or None)
    is_creation: bool = False
    removed: int | None = None  # the node that loses a name

    @property
    def nodes(self):
        return {self.node, *(node for _, node in self.names if node)}

    @property
    def folders(self):
        return {folder for (folder, _), _ in self.names}


def _effects(calls):
    """Also the syncs: a time, a node or None, and a range or None."""
    effects, syncs, entries, lengths, nodes = [], [], {}, {}, count(1)

    def name_of(path):
        folder, _, last = path.rpartition("/")
        return entries[0, folder] if folder else 0, last

    def sectors(time, node, offset, content):
        for at in range(offset // SECTOR * SECTOR, offset + len(content), SECTOR):
            start = max(at, offset)
            piece = content[start - offset : at + SECTOR - offset]
            effects.extend([_Effect(time, "sector", node, start, piece)] * bool(piece))

    for time, (verb, *arguments) in enumerate(calls):
        path, *rest = arguments or ["."]
        name = name_of(path)
        node = 0 if path == "." else entries.get(name)
        if verb in ("write", "dsync"):
            sectors(time, node, *rest)
            old, end = lengths[node], rest[0] + len(rest[1])
            for at in [*range(old // SECTOR * SECTOR + SECTOR, end, SECTOR), end] * (end > old):
                effects.append(_Effect(time, "length", node, at))
            lengths[node] = max(old, end)
            syncs += [(time, node, range(rest[0], end))] * (verb == "dsync")
        elif verb == "truncate":
            old, lengths[node] = lengths[node], rest[0]
            sectors(
                time, node, rest[0], bytes(max(min(old, -(-rest[0] // PAGE) * PAGE) - rest[0], 0))
            )
            if rest[0] != old:
                effects.append(_Effect(time, "cut" if rest[0] < old else "length", node, rest[0]))
        elif "sync" in verb:
            syncs.append((time, None if verb == "sync" else node, None))
        else:
            other = name_of(rest[0]) if rest else None
            if is_creation := verb in ("create", "mkdir"):
                node = next(nodes)
                lengths[node] = 0 if verb == "create" else None
            names = {
                "rename": ((name, None), (other, node)),
                "link": ((other, node),),
                "exchange": ((name, entries.get(other)), (other, node)),
            }.get(verb, ((name, node if is_creation else None),))
            removed = {"rmdir": node, "rename": entries.get(other)}.get(verb)
            effects.append(_Effect(time, "names", node, 0, b"", names, is_creation, removed))
            entries.update(names)
    return effects, syncs, lengths


def _standing(effects, syncs):
    """Given these syncs: the changes that are in btrfs's log, and the folders that they carry."""
    wholes = [time for time, node, _ in syncs if node is None]
    synced = {
        node
        for effect in effects
        for node in effect.nodes
        for time, target, _ in syncs
        if time >= effect.time
        and target in (node, *effect.folders)
        and not any(effect.time < whole < time for whole in wholes)
    }
    logged = {each for each in effects if each.kind == "names" and each.nodes & synced}
    return logged, {e for e in effects if any(_makes_room(e, each) for each in logged)}


def _makes_room(earlier, later):
    return earlier.is_creation and any(to and name[0] == earlier.node for name, to in later.names)


def _needs(later, earlier, is_linux, logged, carried):
    """Whether one effect cannot persist without another."""
    if "names" not in (later.kind, earlier.kind):
        if later.node != earlier.node:
            return False
        if later.kind != "sector":
            return earlier.kind != "sector"
        if earlier.kind == "sector":
            return later.at // SECTOR == earlier.at // SECTOR
        return earlier.kind == "cut" and later.at >= -(-earlier.at // PAGE) * PAGE
    if later.kind != earlier.kind:
        return False
    is_move = len(later.folders) > 1
    if _makes_room(earlier, later) and (is_linux or is_move):
        return True
    if later.removed in earlier.folders and len(earlier.folders) > 1:
        return True
    is_exchanged = len(later.nodes) > 1 and earlier.is_creation and earlier.node in later.nodes
    if is_exchanged and (is_move or not is_linux):
        return True
    if not is_linux or later in carried or not later.folders & earlier.folders:
        return False
    is_in_log = earlier in logged and any(node for _, node in earlier.names)
    return later not in logged or (is_in_log and earlier.node != later.node)


def _is_covered(effect, sync, is_linux, effects, durable):
    time, node, span = sync
    if effect.time > time:
        return False
    if node is None:
        return True
    if effect.kind == "names":
        own = [e for e in effects if e.names and e.node == node and e.time <= time]
        if node in effect.folders or not (is_linux and own and own[0].is_creation):
            return node in effect.folders
        is_room_new = any(_makes_room(e, own[0]) for e in effects if e not in durable)
        moves = [each for each in own if len(each.folders) > 1 and is_room_new]
        return own[0] not in durable and effect is [*moves, own[0]][0]
    if effect.node != node or span is None:
        return effect.node == node
    if effect.kind == "sector":
        return span.start // SECTOR <= effect.at // SECTOR <= (span.stop - 1) // SECTOR
    # The step by which the file last became long enough to hold the range.
    length, reaching = 0, None
    for each in effects:
        if each.node == node and each.kind in ("length", "cut") and each.time <= time:
            reaching = each if length < span.stop <= each.at else reaching
            length = each.at
    return effect is reaching


def _is_unlogged(creation, effects, syncs, logged):
    """Whether only btrfs's log held this creation, and a rename over the file took it out."""
    is_committed = any(t > creation.time and to in (None, *creation.folders) for t, to, _ in syncs)
    is_replaced = any(e.removed == creation.node != e.node and e not in logged for e in effects)
    return creation.is_creation and is_replaced and not is_committed


def brute_force(calls, file_system, most_effects=12):
    """None if more effects than that can be lost."""
    (effects, syncs, lengths), is_linux = _effects(calls), file_system == "linux"
    durable = set()
    for number, sync in enumerate(syncs):
        done = [effects[n] for n in durable]
        covered = {
            n for n, e in enumerate(effects) if _is_covered(e, sync, is_linux, effects, done)
        }
        covered -= durable
        so_far = _standing([e for e in effects if e.time <= sync[0]], syncs[: number + 1])
        for n in reversed(range(len(effects))):
            if n not in durable and any(
                _needs(effects[m], effects[n], is_linux, *so_far) for m in covered if m > n
            ):
                covered.add(n)
        durable |= covered
    unsafe = [n for n in range(len(effects)) if n not in durable]
    if len(unsafe) > most_effects:
        return None
    standing = _standing(effects, syncs)
    pairs = [
        (n, m)
        for n, m in combinations(unsafe, 2)
        if _needs(effects[m], effects[n], is_linux, *standing)
    ]
    if is_linux:
        unsafe += [n for n in durable if _is_unlogged(effects[n], effects, syncs, standing[0])]
    subsets = (set(lost) for size in range(len(unsafe) + 1) for lost in combinations(unsafe, size))
    return {
        _outcome(effects, lost, lengths)
        for lost in subsets
        if not any(n in lost and m not in lost for n, m in pairs)
    }


def _entries(effects, lost):
    """Follows each entry through its names, and moves the earlier on where two meet."""
    real, routes, at = {}, {}, {}
    for number, effect in enumerate(effects):
        before = {name: real.pop(name, None) for name, _ in effect.names}
        free = {link for link in before.values() if link}
        for name, node in effect.names:
            if node:
                same = (
                    link for old, link in before.items() if link and link[1] == node and old != name
                )
                real[name] = link = next(same, (number, node))
                free.discard(link)
                routes.setdefault(link, []).append((number, name))
                if number not in lost and (link in at or len(effect.nodes) == 1):
                    at[link] = len(routes[link]) - 1
        for link in free:
            routes[link].append((number, None))
            is_there = at.get(link) == len(routes[link]) - 2
            if number not in lost and (is_there or len(effect.names) == 1):
                at[link] = len(routes[link]) - 1
    while True:
        places = sorted((routes[link][n][0], link, routes[link][n][1]) for link, n in at.items())
        early = [a[1] for a, b in combinations(places, 2) if a[2] and a[2] == b[2]]
        if not early:
            return {name: link[1] for _, link, name in places if name}
        at[early[0]] += 1
        if name := routes[early[0]][at[early[0]]][1]:
            at |= {link: 0 for link in routes if link[1] == name[0] and link not in at}


def _outcome(effects, lost, kinds):
    entries, lengths = _entries(effects, lost), dict.fromkeys(kinds, 0)
    contents = {node: bytearray(4 * PAGE) for node in kinds}
    for effect in (effect for n, effect in enumerate(effects) if n not in lost):
        if effect.kind == "sector":
            contents[effect.node][effect.at : effect.at + len(effect.content)] = effect.content
        elif effect.kind != "names":
            lengths[effect.node] = effect.at
        if effect.kind == "cut":
            contents[effect.node][effect.at :] = bytes(4 * PAGE - effect.at)

    def walk(folder, prefix):
        for (parent, name), node in entries.items():
            if parent == folder and node and kinds[node] is None:
                yield prefix + name, None
                yield from walk(node, f"{prefix}{name}/")
            elif parent == folder and node:
                yield prefix + name, bytes(contents[node][: lengths[node]])

    return frozenset(walk(0, ""))
