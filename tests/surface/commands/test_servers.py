"""Every dynamic command, on a threaded server."""

import json
import os
import signal
from functools import cache
from pathlib import Path

import pytest

import bento
from tests import tools

SOURCE = tools.ROOT / "tests/programs/kv_server.c"
SETS = "".join(f"set {key} {key}0\n" for key in range(1, 9))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    @cache
    def build(*flags):
        output = tmp_path_factory.mktemp("server") / "kv"
        return tools.compile_program(output, "-O1", "-g", "-pthread", SOURCE, *flags)

    return build


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sets").write_text(SETS)
    Path("mixed").write_text(SETS + "".join(f"get {key}\n" for key in range(1, 9)))


def client(program, requests="sets", verb="ask"):
    return bento.Server(f"{program} {verb} < {requests}")


def racing(program):
    return bento.Server(f"for n in 1 2 3 4; do {program} ask < sets & done; wait")


def test_trace_stops_the_server_and_prints_the_clients_output(server):
    options = "--client", f"{server()} ask < sets", "--ready", f"{server()} ask < /dev/null"
    done = tools.bento("trace", "-o", "trace", *options, "--", server(), "serve", "pool")
    assert done.stdout == "stored\n" * 8
    assert bento.report("trace").totals["clflush"] == 16


@pytest.mark.parametrize(
    ("options", "arguments", "cause"),
    [
        (["--client", "exit 3"], ["serve", "pool"], "the client exited with status 3"),
        (["--client", "true"], ["serve", "absent/pool"], "server ended before it was ready"),
        (
            ["--client", "true", "--ready", "false", "--timeout", "0.5"],
            ["serve", "pool"],
            "never succeeded",
        ),
        (["--client", "echo die | KV ask"], ["serve", "pool"], "server ended while the client ran"),
        (["--client", "true", "--stop-signal", "NOPE"], ["serve", "pool"], "no signal NOPE"),
    ],
)
def test_whoever_fails_is_named(server, options, arguments, cause):
    options = [word.replace("KV", str(server())) for word in options]
    assert (
        cause
        in tools.bento("trace", "-o", "t", *options, "--", server(), *arguments, status=2).stderr
    )


@pytest.mark.parametrize("inherited", [signal.SIG_DFL, signal.SIG_IGN])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_the_stop_signal_comes_first(number, inherited, capfd, request):
    earlier = signal.signal(number, inherited)
    request.addfinalizer(lambda: signal.signal(number, earlier))
    name = number.name.removeprefix("SIG")
    script = f"trap 'echo clean stop; exit' {name}; touch up; while :; do sleep 0.02; done"
    bento.trace(["sh", "-c", script], "t", server=bento.Server("true", "test -e up", number))
    assert "clean stop" in capfd.readouterr().err


def test_verify_masks_what_cannot_be_pinned(server):
    patched = bento.patch(server(), "patched").output
    result = bento.verify(server(), patched, ["serve", "pool"], server=client(server(), "mixed"))
    assert result.passed, result.to_json()
    assert result.sites["ran"] == result.sites["rewritten"] > 0
    assert result.masked["pm_bytes"] == 64 or "proof" in result.evidence
    assert sorted(os.listdir()) == ["mixed", "patched", "sets"]


def test_with_racing_threads_the_verdict_rests_on_the_proof(server):
    patched = bento.patch(server(), "patched").output
    result = bento.verify(server(), patched, ["serve", "pool"], server=racing(server()))
    assert (result.verdict, result.evidence) == ("verified", ["status", "output", "proof"])


@pytest.mark.parametrize("drive", [client, racing])
def test_masking_hides_no_lost_guarantee(server, drive):
    patched = bento.patch(server(), "patched").output
    clwb, prefetch = bytes.fromhex("660fae37"), bytes.fromhex("660f180f")
    patched.write_bytes(patched.read_bytes().replace(clwb, prefetch))
    for broken in (patched, server("-DLOSES_VALUES")):
        result = bento.verify(server(), broken, ["serve", "pool"], server=drive(server()))
        assert "missing-flush" in {violation.kind for violation in result.violations}


def test_check_names_the_function_that_loses_stores(server):
    def check(program, **options):
        Path("pool").unlink(missing_ok=True)
        command = [program, "serve", "pool"]
        return bento.check(command, "pm.json", server=client(server(), "mixed"), **options)

    assert check(server(), update=True).unpersisted_bytes == {"store_item": 0, "fetch_item": 64}
    assert check(bento.patch(server(), "./patched").output.absolute()).passed
    (failure,) = (each for each in check(server("-DLOSES_VALUES")).checks if not each.passed)
    assert (failure.rule, failure.function) == ("durability", "store_item")
    blind = check(server("-DLOSES_VALUES"), durability=False)
    assert blind.passed and "flushes fell from 16 to 8" in blind.warnings[0]


def test_a_report_leads_with_the_lost_values_once_the_rest_is_suppressed(server):
    command = [server("-DLOSES_VALUES"), "serve", "pool"]
    bento.trace(command, "trace", stores=True, server=client(server(), "mixed"))
    Path("bento.toml").write_text(
        '[[suppress]]\nkind = "unpersisted-store"\nfunction = "fetch_*"\n'
    )
    report = bento.report("trace").to_json()
    assert [each["function"] for each in report["suppressed"]] == ["fetch_item"]
    assert (report["findings"][0]["function"], report["unpersisted_bytes"]) == ("store_item", 192)


@pytest.mark.parametrize("verb", ["ask", "ask-buffered"])
def test_crashtest_with_a_checker(server, verb):
    def test(*flags, **options):
        command, checker = [server(*flags), "serve", "pool"], [server(), "check", "{}"]
        return bento.crashtest(
            command, checker, server=client(server(), verb=verb), budget=200, **options
        )

    assert test().passed
    assert test("-DLOSES_VALUES").failure.message == "a value is lost"
    assert test("-DUNSYNCED_LOG", lose_unsynced=False).passed
    failure = test("-DUNSYNCED_LOG").failure
    assert (failure.message, failure.output_bytes) == ("the log is short", len("stored\n"))
    assert not any(map(os.path.exists, ["pool", "pool.log", "kv.socket"]))


def test_crashtest_drives_a_server_through_its_client(server):
    def test(program, status):
        words = "--script", "mixed", "--client", f"{server()} ask", "--budget", "30", "--json"
        done = tools.bento("crashtest", *words, "--", program, "serve", "pool", status=status)
        return json.loads(done.stdout)

    assert test(server(), 0)["tried"] == 30
    cause = test(server("-DLOSES_VALUES"), 1)["failure"]["cause"]
    assert (cause["kind"], cause["function"]) == ("missing-flush", "store_item")


def test_minimize_and_tune_take_a_server(server):
    checker, drive = [server(), "check", "{}"], client(server())
    result = bento.minimize(server(), "out", checker, [["serve", "pool"]], server=drive, budget=60)
    assert result.passed and result.executed_flushes_after == 16
    tuned = bento.tune(
        server(), "out", ["serve", "pool"], server=drive, prepare="rm -f pool", rounds=6
    )
    assert tuned.outputs_compared and not any(each.rejection for each in tuned.candidates)
