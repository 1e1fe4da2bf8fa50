"""Random functions keep their results and their guarantees, under every rule and assumption."""

import random
from collections import Counter

import pytest

import bento
from tests.rewriting.rewriter.building import (
    ALONE,
    ASSUMPTIONS,
    patched,
    sites_of,
    stepped_assembly,
    unconverted,
)
from tests.rewriting.rewriter.execution import FLUSHES, execute
from tests.rewriting.rewriter.guarantees import assert_kept, faults
from tests.rewriting.rewriter.random_programs import random_program

FUNCTIONS = 80
INPUTS = (0x9E3779B97F4A7C00, 0x61C8864680B583F8, 0xD1B54A32D192ED2B)
OPTIONAL_RULES = ["merge-fences", "coalesce", "across-calls", "cheap-fences"]
SFENCE, NOP = bytes.fromhex("0faef8"), bytes.fromhex("0f1f00")


def build(folder, seed, flags):
    text = random_program(seed, FUNCTIONS, position_independent="-pie" in flags)
    program = stepped_assembly(folder / "random", text, *flags)
    return program, execute(program, INPUTS)


@pytest.fixture(scope="module")
def pie(tmp_path_factory):
    return build(tmp_path_factory.mktemp("pie"), 0, ["-pie"])


@pytest.fixture(scope="module")
def stripped(tmp_path_factory):
    return build(tmp_path_factory.mktemp("stripped"), 1000, ["-no-pie", "-s"])


def total(executions, *kinds):
    counts = sum((execution.counts for execution in executions.values()), Counter())
    return sum(counts[kind] for kind in kinds)


def check(sample, backend, assume):
    program, before = sample
    # Random code may load a line that it has just flushed. Naming every function converts it too.
    output, result = patched(program, backend, assume=assume, only=["*"])
    after = execute(output, INPUTS)
    assert_kept(before, after, assume)
    assert len(unconverted(result)) <= 0.03 * len(sites_of(result, "clflush", "clflushopt"))
    assert total(after, "clflush", "clflushopt") <= 0.03 * total(before, "clflush", "clflushopt")
    # The rules did apply, so the check above was not about a plain conversion.
    assert total(after, *FLUSHES) < total(before, *FLUSHES)
    assert total(after, "mfence") < total(before, "mfence")
    assert any(site.action == "removed" for site in sites_of(result, "sfence", "mfence"))


@pytest.mark.parametrize("assumption", ASSUMPTIONS)
def test_position_independent_functions(pie, backend, assumption):
    check(pie, backend, ASSUMPTIONS[assumption])


def test_stripped_functions_at_fixed_addresses(stripped, backend):
    check(stripped, backend, ())


def test_rules_for_amd(pie):
    program, before = pie
    output, _ = patched(program, cpu="amd")
    assert_kept(before, execute(output, INPUTS))


def test_the_papers_rule_holds_for_one_thread_only(pie, backend):
    program, before = pie
    output, result = patched(program, backend, rules="paper")
    after = execute(output, INPUTS)
    assert_kept(before, after, ALONE)
    assert faults(before, after)
    assert any("thread" in warning for warning in result.warnings)


def test_one_fence_left_out_is_noticed(tmp_path):
    """Leaves out each sfence of a patched program in turn, until the check fails."""
    program = stepped_assembly(tmp_path / "random", random_program(0, 4, True))
    before = execute(program, INPUTS)
    output, _ = patched(program)
    assert_kept(before, execute(output, INPUTS))
    code = output.read_bytes()

    def noticed(offset):
        output.write_bytes(code[:offset] + NOP + code[offset + len(NOP) :])
        return faults(before, execute(output, INPUTS))

    offsets = [offset for offset in range(len(code)) if code.startswith(SFENCE, offset)]
    assert any(noticed(offset) for offset in reversed(offsets))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    text = random_program(2000, 20, position_independent=True)
    program = stepped_assembly(tmp_path_factory.mktemp("small") / "random", text)
    return program, execute(program, INPUTS)


@pytest.mark.parametrize("left_out", OPTIONAL_RULES)
def test_no_rule_depends_on_another_for_its_soundness(small, left_out):
    program, before = small
    rules = program.with_name(f"without-{left_out}.toml")
    kept = [rule for rule in ("clwb", *OPTIONAL_RULES) if rule != left_out]
    rules.write_text(f'format = 1\nname = "test"\nrules = {kept}\n')
    bento.patch(program, program.with_name("out"), rules=rules)
    assert_kept(before, execute(program.with_name("out"), INPUTS))


@pytest.mark.parametrize("assumption", ASSUMPTIONS)
def test_skipping_any_sites_is_sound_and_so_is_patching_them_later(small, assumption):
    (program, before), assume = small, ASSUMPTIONS[assumption]
    sites = bento.scan(program).sites
    skipped = {site.address for site in random.Random(assumption).sample(sites, len(sites) // 4)}
    partly, result = patched(program, skip=[hex(address) for address in skipped], assume=assume)
    assert {site.action for site in result.sites if site.address in skipped} == {"skipped"}
    assert_kept(before, execute(partly, INPUTS), assume)
    assert_kept(before, execute(patched(partly, assume=assume)[0], INPUTS), assume)
