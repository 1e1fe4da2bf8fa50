"""Each litmus test's original program is assembled, patched, read back, and given to the model."""

import re

import pytest
from iced_x86 import Decoder, Mnemonic

import bento
from bento.binary.elf import load_image, read_record
from bento.judging.model import OK, litmus_tests, parse_program, verdict
from tests.judging.model.test_litmus import RULES
from tests.rewriting.rewriter.building import assembly_file, function
from tests.tools import compile_program, run

FORMS = {
    "store": "mov qword ptr {place}, {value}",
    "nt": "mov eax, {value}; movnti {place}, rax",
    "xchg": "mov eax, {value}; xchg {place}, rax",
    "load": "mov {register}, {place}",
    "if": "cmp {register}, {value}; jne 9f",
    "FL": "clflush {place}",
    "WB": "clwb {place}",
    "SF": "sfence",
    "MF": "mfence",
}
SPELLED = {
    Mnemonic.CLFLUSH: "FL",
    Mnemonic.CLWB: "WB",
    Mnemonic.SFENCE: "SF",
    Mnemonic.MFENCE: "MF",
}


def threads_of(test):
    original = re.sub(r"\[([^>]*)>[^]]*\]", r"\1", test.program)
    return [
        [step.strip() for step in part.split(";") if step.strip()] for part in original.split("||")
    ]


def offset_of(name):
    return 128 * (ord(name[0]) - ord("a")) + 8 * int(name[1:] if name[1:].isdigit() else 0)


def assembled(name, steps):
    registers, lines = {}, ["nop dword ptr [rax+rax+1]"]
    for number, (operation, location, value, register) in enumerate(
        parse_program(";".join(steps))[0]
    ):
        place = (
            "[rsp-8]" if location[:1] == "s" else location and f"[rip+memory+{offset_of(location)}]"
        )
        wide = registers.setdefault(
            register, ["rcx", "rdx", "rsi", "rdi", "r8"][len(registers) % 5]
        )
        lines += [
            f"{name}_{number}:",
            FORMS[operation].format(place=place, value=value, register=wide),
        ]
    return function(name, "\n".join([*lines, f"{name}_{len(steps)}:", "9: ret"]))


def read_back(image, symbols, name, steps):
    """The steps of the first version, on the path on which every `if` holds."""
    record = read_record(image)
    code = next((f.code for f in (record.functions if record else ()) if f.name == name), None)
    if code is None:
        return steps
    ends = {symbols[f"{name}_{number + 1}"]: step for number, step in enumerate(steps)}
    names = {offset_of(n): n for n in re.findall(r"\b(?:[a-z]\d?|out)\b", " ".join(steps))}
    original = {
        i.ip: i.next_ip
        for i in Decoder(64, image.read(symbols[f"{name}_0"], 600), ip=symbols[f"{name}_0"])
    }
    found = []
    for instruction in Decoder(64, image.read(*code), ip=code[0]):
        role, word = record.moved_at(instruction.ip).role, SPELLED.get(instruction.mnemonic)
        if instruction.mnemonic == Mnemonic.RET:
            return found
        if word in ("FL", "WB"):
            offset = instruction.memory_displacement - symbols["memory"]
            found.append(f"{word} {names[offset] if instruction.is_ip_rel_memory_operand else 's'}")
        elif word or (instruction.has_lock_prefix and role):
            found.append(word or "MF")
        elif role != "gate" and (
            step := ends.pop(original.get(record.origin_of(instruction.ip)), None)
        ):
            found += [step] * (step[:2] not in SPELLED.values())
    raise AssertionError("the copy never returns")


# Streaming needs calls to libc, which test_assumptions.py makes.
@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "unordered-copies"])
def test_what_the_rules_make_of_each_program_is_sound(rule, tmp_path):
    tests = [t for t in litmus_tests(rule) if not re.search(r"\b(copy|rep|MS) ", t.program)]
    threads = {
        (n, t): steps for n, test in enumerate(tests) for t, steps in enumerate(threads_of(test))
    }
    text = "".join(assembled(f"t{n}x{t}", steps) for (n, t), steps in threads.items())
    text += ".globl main\n" + function("main", "ret") + ".bss\n.p2align 12\nmemory: .zero 4096\n"
    program = compile_program(tmp_path / "main", assembly_file(tmp_path / "main.s", text))
    listed = (line.split() for line in run("nm", program).stdout.splitlines())
    symbols = {words[2]: int(words[0], 16) for words in listed if len(words) == 3}
    changed = 0
    for setting in {(tuple(test.rules), tuple(test.assume)) for test in tests}:
        (tmp_path / "rules.toml").write_text(f"rules = {list(setting[0])}")
        result = bento.patch(
            program, tmp_path / "out", rules=tmp_path / "rules.toml", assume=setting[1]
        )
        assert not [warning for warning in result.warnings if "not proved" in warning]
        image = load_image(tmp_path / "out")
        for n, test in enumerate(tests):
            parts = [
                (steps, read_back(image, symbols, f"t{n}x{t}", steps))
                for t, steps in enumerate(threads_of(test))
            ]
            is_for_one = "single-threaded" in test.assume or "paper" in test.rules
            if (tuple(test.rules), tuple(test.assume)) == setting and not (
                is_for_one and len(parts) > 1
            ):
                rewrite = " || ".join(
                    f"[{'; '.join(old)} > {'; '.join(new)}]" for old, new in parts
                )
                assert verdict(rewrite, "px86", test.has_persistent_caches) == OK, rewrite
                changed += any(old != new for old, new in parts)
    assert changed
