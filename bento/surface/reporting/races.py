"""Races as SARIF, JUnit XML and a page, and the sentences that those share with the terminal."""

import shlex
from xml.etree.ElementTree import Element

from bento.judging.findings.catalog import RACE_KINDS
from bento.judging.findings.places import CallPath
from bento.judging.gate.judge import Check
from bento.judging.races.result import Race, RacesResult
from bento.support.text import counted
from bento.surface.reporting import gate
from bento.surface.reporting.html.elements import tag
from bento.surface.reporting.html.excerpts import source_listing
from bento.surface.reporting.html.page import document
from bento.surface.reporting.sarif import related_locations, sarif_log, sarif_result

_ENDINGS = {
    "time-limit": " before the time limit",
    "interrupted": " before the interruption",
}


def coverage_of(result: RacesResult) -> str:
    pairs = f"{result.pairs_tried:,} of {counted(result.pairs, 'pair')}"
    runs = counted(result.runs + 1, "run") + _ENDINGS.get(result.stopped or "", "")
    return f"tried {pairs} of a store and a load, in {runs} (seed {result.seed})"


def notes_of(result: RacesResult) -> list[str]:
    notes = list(result.notes)
    if result.unconfirmed:
        notes.append(f"the checker accepts the images of {counted(result.unconfirmed, 'race')}")
    if result.suppressed:
        notes.append(f"{counted(len(result.suppressed), 'race')} suppressed")
    return notes


def paths_of(race: Race) -> dict[str, CallPath]:
    return {"store": race.store_path, "other" if race.is_between_stores else "load": race.load_path}


def _story(race: Race) -> str:
    sentences = [race.summary, *race.story]
    if failure := race.failure:
        said = f": {failure.message.splitlines()[-1].rstrip('.')}" if failure.message else ""
        sentences.append(f"after a crash then, the checker {failure.reason}{said}")
    return " ".join(f"{each[0].upper()}{each[1:]}." for each in sentences)


def as_sarif(result: RacesResult) -> str:
    results = []
    for number, race in enumerate([*result.races, *result.suppressed]):
        is_readers = race.kind == "missing-invalidation"
        found = sarif_result(
            race.kind,
            "error",
            _story(race),
            race.load if is_readers else race.store,
            identity=f"{race.store.owner} > {race.load.owner}",
            fallback=result.command[0],
        )
        found |= related_locations(
            {
                "The other side is here.": race.store if is_readers else race.load,
                "The reader acts here.": race.next_place,
                "The reader had seen this.": race.seen,
            }
        )
        is_excused = race.known or number >= len(result.races)
        results.append(found | ({"suppressions": [{"kind": "external"}]} if is_excused else {}))
    rules = {name: (kind.title, kind.advice) for name, kind in RACE_KINDS.items()}
    return sarif_log(rules, results, [*result.warnings, *notes_of(result)])


def as_junit(result: RacesResult) -> str:
    checks = [
        Check(race.kind, f"{race.kind} from {race.store} to {race.load}", race.known, _story(race))
        for race in result.races
    ]
    message = "; ".join([coverage_of(result), *notes_of(result)])
    return gate.as_junit(checks or [Check("races", "races", result.passed, message)], "bento races")


def as_html(result: RacesResult) -> str:
    found = counted(len(result.races), "race") if result.races else "no race"
    hidden = [_article(race, "suppressed") for race in result.suppressed]
    return document(
        "bento races",
        tag("h1", "bento races"),
        tag("p", f"{shlex.join(result.command)}: {found}; {coverage_of(result)}", class_="muted"),
        *(tag("p", warning, class_="warning") for warning in result.warnings),
        *(tag("p", note, class_="muted") for note in notes_of(result)),
        *(_article(race, "known" if race.known else None) for race in result.races),
        tag("details", tag("summary", f"{len(hidden):,} suppressed"), *hidden) if hidden else None,
    )


def _article(race: Race, excuse: str | None) -> Element:
    failure = race.failure
    return tag(
        "article",
        tag(
            "h3",
            race.kind,
            tag("small", f"{race.pool.rpartition('/')[2]}+{race.offset:#x}"),
            tag("span", excuse, class_="fix") if excuse else None,
        ),
        tag("p", _story(race)),
        tag(
            "div",
            _side("The store", race.store_path),
            _side("The other store" if race.is_between_stores else "The load", race.load_path),
            class_="pair",
        ),
        tag("p", RACE_KINDS[race.kind].advice, class_="muted"),
        tag("p", failure.reproduce, class_="muted") if failure else None,
        class_="level-note" if excuse else "level-error",
    )


def _side(title: str, path: CallPath) -> Element:
    frames = (tag("li", str(place)) for place in path.places)
    return tag(
        "div",
        tag("h4", f"{title}, at {path.accessor}"),
        source_listing(path.accessor),
        tag("ul", *frames, class_="frames") if len(path.places) > 1 else None,
    )
