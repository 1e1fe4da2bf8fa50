"""Generates random functions, in assembly, for the stepper.

Registers: r8 and r9 hold data, and r10 the bits that decide branches. rbx points into the pool with
unknown alignment, r12 is line-aligned, r13 moves, and rbp is either a frame pointer or a fourth
pointer into the pool. r14 and r15 count loops. The others are scratch. Helpers keep r8 to r10, and
callers rely on it, as they do under gcc's -fipa-ra.
"""

import random

from tests.rewriting.rewriter.building import case, function

_SAVED = ["rbp", "rbx", "r12", "r13", "r14", "r15"]
_SCRATCH = ["rax", "rcx", "rdx", "rsi", "rdi", "r11"]
_FRAME = 72

# A store that leaves the flags and the scratch registers alone.
_PLAIN_STORES = [
    *["mov [{}], r8"] * 6,
    "mov [{}], r9d",
    "mov [{}], r8b",
    "mov word ptr [{}], 77",
    "movups [{}], xmm0",
    "vmovdqu [{}], ymm0",
    "movq [{}], xmm0",
    "movhps [{}], xmm0",
    "pextrb [{}], xmm0, 1",
    "movbe [{}], r9",
    "not qword ptr [{}]",
    "stmxcsr [{}]",
    "fld1; fstp qword ptr [{}]",
    "movnti [{}], r8",
    "movnti [{}], r9d",
    "xchg [{}], r9b",
]
_OTHER_STORES = [
    "add [{}], r8",
    "inc dword ptr [{}]",
    "shl qword ptr [{}], 1",
    "bts qword ptr [{}], 5",
    "xadd [{}], r9",
    "cmp r8, r9; setb [{}]",
    "mov rax, r8; cmpxchg [{}], r9",
    "lock add [{}], r8b",
    "mov rax, r8; lock cmpxchg [{}], r9b",
    "lea rdi, [{}]; mov rax, r8; stosq",
    "lea rdi, [{}]; mov rax, r8; mov ecx, 3; rep stosq",
    "lea rdi, [{}]; lea rsi, [rbx+512]; mov ecx, 5; rep movsb",
    "lea rdi, [{}]; pcmpeqb xmm1, xmm1; maskmovdqu xmm0, xmm1",
    "lea rax, [{}]; and rax, -16; movntdq [rax], xmm0",
    "lea rax, [{}]; and rax, -32; vmovntps [rax], ymm0",
]
_ARITHMETIC = [
    "add r8, r9",
    "imul r9, r8, 29",
    "ror r8, 7",
    "lea r8, [r8+r9*2+1]",
    "movq xmm0, r8",
    "pause",
    "lfence",
    "rdtsc",
    "rdtscp",
    "add r13, 8",
    "add r13, 64",
    "and r13, -64",
    "and r13, ~0x40",
    "lea r13, [rbx+16]",
    "mov r13, r12",
    "mov rax, r8; and eax, 0x78; lea r13, [rbx+rax]",
    "test r8b, 1; cmovnz r13, rbx",
]
_RANGE_LOOP = (
    "add rsi, rdi; and rdi, -64; 1: {} [rdi]; add rdi, 64; cmp rdi, rsi; jb 1b"  # rsi is a size
)
_SPIN = "rdtscp; mov esi, eax; {}; 1: rdtscp; sub eax, esi; cmp eax, 2; jb 1b"
HELPERS = {
    "flush": "clflush [rdi]; ret",
    "flush_opt": "clflushopt [rdi]; ret",
    "fence": "mfence; ret",
    "store_fence": "sfence; ret",
    "persist": "clflush [rdi]; mfence; ret",
    "flush_spin": _SPIN.format("clflush [rdi]") + "; ret",
    "flush_range": _RANGE_LOOP.format("clflush") + "; ret",
    "persist_range": "mfence; " + _RANGE_LOOP.format("clflush") + "; mfence; ret",
    "flush_unoptimized": (
        "push rbp; mov rbp, rsp; mov [rbp-8], rdi; mov rax, [rbp-8]; clflush [rax]; pop rbp; ret"
    ),
    "flush_nested": "push rdi; call flush; pop rdi; add rdi, 8; jmp flush",
    "flush_maybe": "test r8b, 2; jz 1f; clflush [rdi]; 1: ret",
    "fence_maybe": "test r8b, 4; jz 1f; mfence; 1: ret",
    "store_and_flush": "mov [rdi], r8; clflush [rdi]; ret",
    "flush_and_count": "clflush [rdi]; inc qword ptr [rip+shared+64]; ret",
    "store_only": "mov [rdi], r9; ret",
    "stream_only": "movnti [rdi], r9; ret",
    "write_back": "clwb [rdi]; ret",
    "advance_pointer": "add qword ptr [rdi], 64; ret",
    "flush_or_abort": "test rdi, rdi; jz 1f; clflush [rdi]; ret; 1: push rax; call abort@PLT",
    "fence_if_small": "cmp esi, 64; jae 1f; mfence; 1: clflush [rdi]; ret",
    "load_only": "add r9, [rdi]; ret",
    "compute": "lea r8, [r8+r9+3]; ret",
}


class _Function:
    def __init__(self, name, rng, position_independent):
        self.name = name
        self.rng = rng
        self.position_independent = position_independent
        self.leaf = rng.random() < 0.4
        self.frame_pointer = rng.random() < 0.4
        self.escapes = not self.leaf and rng.random() < 0.2
        self.labels = 0
        self.loop_depth = 0
        self.cold = []
        self.helpers = []
        # Few addresses to a function, so that its flushes and stores often meet on a line.
        self.addresses = [self._new_address() for _ in range(rng.randint(2, 5))]
        if self.leaf:
            self.slots = [f"rsp-{8 * n}" for n in rng.sample(range(1, 17), rng.randint(1, 4))]
        else:
            self.slots = ["rsp", "rsp+8", "rbp-56" if self.frame_pointer else "rsp+16"]

    def text(self):
        lines = []
        for count, register in enumerate(_SAVED, 2):
            lines.append(f"push {register}")
            if count == 2 or not self.frame_pointer:
                lines.append(f".cfi_def_cfa_offset {8 * count}")
            if count == 2 and self.frame_pointer:
                lines.append("mov rbp, rsp; .cfi_def_cfa_register rbp")
        if not self.leaf:
            lines.append(f"sub rsp, {_FRAME}")
        if not self.frame_pointer:
            lines.append(f".cfi_def_cfa_offset {56 + (0 if self.leaf else _FRAME)}; mov rbp, rcx")
        lines.append("mov rbx, rdi; mov r13, rdx; mov r12, rdi; and r12, -64")
        lines.append("mov r10, rsi; mov r8, rsi; imul r9, rsi, 77")
        lines += [f"mov [{slot}], r9" for slot in self.slots]
        if self.escapes:
            lines.append("lea rax, [rsp+8]; mov [rip+shared+128], rax")
        lines += [self.block(self.rng.randint(3, 10), 2), f".L{self.name}_exit:"]
        lines += [f"add r9, [{slot}]" for slot in self.slots]
        lines.append("lea rax, [r8+r9*2]" + ("" if self.leaf else f"; add rsp, {_FRAME}"))
        lines += [f"pop {register}" for register in reversed(_SAVED)]
        lines.append(self.rng.choice(["ret"] * 4 + ["mov edi, 0xe0001000; jmp flush", "jmp fence"]))
        return case(self.name, "\n".join([*lines, *self.cold])) + "".join(self.helpers)

    def _new_address(self):
        bases = ["rbx", "rbx", "r12", "r12", "r13"] + ([] if self.frame_pointer else ["rbp"])
        return self.rng.choice(bases), self.rng.choice([0, 0, 0, 8, 32, 56, 64, 192])

    def address(self):
        if self.rng.random() < 0.07:
            return f"rip+shared+{self.rng.choice([0, 8, 64])}"
        base, offset = self.rng.choice(self.addresses)
        return f"{base}+{offset + self.rng.choice([0, 0, 0, 0, 8, 16, -8, 7])}"

    def label(self):
        self.labels += 1
        return f".L{self.name}_{self.labels}"

    def block(self, length, depth):
        choices = [(self.plain, 10), (self.other_store, 1), (self.arithmetic, 2), (self.idiom, 5)]
        choices += [(self.live_flags, 1), (self.live_registers, 1), (self.system_call, 0.2)]
        choices += [(self.flush_loop, 1), (self.pointer_in_slot, 0.5), (self.slot_by_pointer, 0.7)]
        if not self.leaf:
            choices += [(self.call, 4), (self.call_own_helper, 3)]
        if depth:
            choices += [(lambda: self.branch(depth - 1), 3), (lambda: self.switch(depth - 1), 0.7)]
            choices += [(lambda: self.loop(depth - 1), 1.5), (self.early_exit, 0.3)]
        makers, weights = zip(*choices, strict=True)
        return "\n".join(make() for make in self.rng.choices(makers, weights, k=length))

    def flush_name(self):
        return self.rng.choices(["clflush", "clflushopt", "clwb"], [8, 1, 1])[0]

    def flush(self):
        return f"{self.flush_name()} [{self.address()}]"

    def fence(self):
        return self.rng.choice(["mfence", "mfence", "sfence"])

    def store(self):
        return self.rng.choice(_PLAIN_STORES).format(self.address())

    def load(self):
        return f"mov r8b, [{self.address()}]"

    def stack_access(self):
        return self.rng.choice(["mov [{}], r8", "mov r9, [{}]"]).format(self.rng.choice(self.slots))

    def plain(self):
        """An instruction that changes neither the flags nor a scratch register."""
        makers = [self.flush, self.fence, self.store, self.load, self.stack_access]
        return self.rng.choices(makers, [6, 3, 3, 1.5, 1.5])[0]()

    def plain_run(self):
        return "\n".join(self.plain() for _ in range(self.rng.randint(1, 5)))

    def other_store(self):
        return self.rng.choice(_OTHER_STORES).format(self.address())

    def arithmetic(self):
        return self.rng.choice(_ARITHMETIC)

    def system_call(self):
        return "mov eax, 39; syscall"

    def idiom(self):
        """What real code does, so that rules apply often, with a chance of a spoiler inside."""
        addresses = [self.address() for _ in range(self.rng.randint(1, 3))]
        stores = [f"mov [{address}], r8" for address in addresses]
        if self.leaf or self.rng.random() < 0.6:
            flushes = [f"clflush [{address}]" for address in addresses]
        else:
            helper = self.rng.choice(["flush", "flush_spin", "flush_unoptimized", "persist"])
            flushes = [f"lea rdi, [{address}]; call {helper}" for address in addresses]
        lines = self.rng.choice(
            [
                [*stores, *flushes, "mfence"],
                [*stores, "mfence", *flushes, "mfence"],
                [*stores, *flushes],
                [line for pair in zip(stores, flushes, strict=True) for line in pair] + ["mfence"],
                stores + [f"{flush}; {self.fence()}" for flush in flushes],
            ]
        )
        if self.rng.random() < 0.5:
            spoiler = self.rng.choice([self.plain, self.arithmetic, self.other_store])()
            lines.insert(self.rng.randrange(len(lines)), spoiler)
        return "\n".join(lines)

    def live_flags(self):
        setter = self.rng.choice(["cmp r8, r9", "add r8, r8", "cmp r8b, 0x80", "xor r9, r9"])
        return f"{setter}\n{self.plain_run()}\nlahf; seto al; and eax, 0xc501; add r9, rax"

    def live_registers(self):
        middle = self.plain_run()
        if not self.leaf and self.rng.random() < 0.5:
            middle += "\nlea rdi, [rbx+8]; call flush; mov rdi, r13; call flush"
        fill = [f"lea {register}, [r8+{n}]" for n, register in enumerate(_SCRATCH)]
        return "\n".join([*fill, middle, *(f"lea r9, [{r}+r9*2]" for r in _SCRATCH)])

    def pointer_in_slot(self):
        """The slot's value changes between two flushes that look the same."""
        slot = self.rng.choice(self.slots)
        change = self.rng.choice(["add qword ptr [{}], 64", "xor byte ptr [{}+1], 1", "nop"])
        flush = f"mov rax, [{slot}]; clflush [rax]"
        return f"mov [{slot}], rbx; {flush}; {change.format(slot)}; {flush}"

    def slot_by_pointer(self):
        """A register that may point to the stack or the pool, and a slot changed through it."""
        slot, other = self.rng.choice(self.slots), self.rng.choice(self.slots)
        detour = self.rng.choice(
            [
                "nop",
                "test r8b, 8; cmovnz rdi, rbx",
                "test r8b, 8; jz 5f; mov rdi, rbx; 5:",
                "movq xmm1, rdi; movq rdi, xmm1",
                "mov rax, rdi; xchg rax, rdi",
                "not rdi; not rdi",
                f"mov [{other}], rdi; mov rdi, [{other}]; mov [{other}], rbx",
            ]
        )
        change = self.rng.choice(["mov [rdi], r13", "add qword ptr [rdi], 64"])
        if not self.leaf and self.rng.random() < 0.4:
            change = "call advance_pointer"
        flush = f"mov rax, [{slot}]; clflush [rax]"
        return f"mov [{slot}], rbx; lea rdi, [{slot}]; {detour}; {flush}; {change}; {flush}"

    def flush_loop(self):
        size = self.rng.choice([8, 64, 130])
        return f"lea rdi, [{self.address()}]; mov esi, {size}; " + _RANGE_LOOP.format(
            self.flush_name()
        )

    def call(self):
        helper = self.rng.choice(list(HELPERS))
        arguments = f"lea rdi, [{self.address()}]; mov esi, {self.rng.choice([8, 100])}"
        if self.rng.random() < 0.1:
            return f"{arguments}; call [rip+pointer_to_{helper}]"
        return f"{arguments}; call {helper}"

    def call_own_helper(self):
        """A random helper, which may be too large to copy, and may call an earlier one."""
        if not self.helpers or self.rng.random() < 0.6:
            makers = [self.flush, self.fence, self.fence, self.store, self.load]
            lines = [make() for make in self.rng.choices(makers, k=self.rng.randint(0, 4))]
            extras = [self.condition("2f"), "push r8; mov [rsp-8], r9; pop r9"]
            extras += ["add r8, [rsp+8]", "mov [rsp+16], r9"]  # the caller's slots, as arguments
            extras += [f"call {self.name}_helper{n}" for n in range(len(self.helpers))[:1]]
            for extra in self.rng.sample(extras, self.rng.randint(0, 2)):
                if "rsp+" not in extra or self.helpers:
                    lines.insert(self.rng.randint(0, len(lines)), extra)
            if self.rng.random() < 0.4:
                lines.insert(0, "jmp 3f; 4: .fill 300, 1, 0x90; 3: cmp r8, r8; jne 4b")
            name = f"{self.name}_helper{len(self.helpers)}"
            self.helpers.append(function(name, "\n".join([*lines, "2: ret"])))
        return f"call {self.name}_helper{self.rng.randrange(len(self.helpers))}"

    def condition(self, target):
        return f"ror r10, 1; {self.rng.choice(['jc', 'jnc'])} {target}"

    def branch(self, depth):
        other, end = self.label(), self.label()
        first = self.block(self.rng.randint(1, 3), depth)
        shape = self.rng.randrange(3)
        if shape == 0:
            return f"{self.condition(end)}\n{first}\n{end}:"
        if shape == 1:
            second = self.block(self.rng.randint(1, 3), depth)
            return f"{self.condition(other)}\n{first}\njmp {end}\n{other}:\n{second}\n{end}:"
        self.cold.append(f"{other}:\n{first}\njmp {end}")
        return f"{self.condition(other)}\n{end}:"

    def early_exit(self):
        return self.condition(f".L{self.name}_exit")

    def loop(self, depth):
        counter, top, test = ["r14d", "r15d"][self.loop_depth], self.label(), self.label()
        self.loop_depth += 1
        body = self.block(self.rng.randint(1, 3), depth)
        self.loop_depth -= 1
        if self.rng.random() < 0.5:
            return f"mov {counter}, 2\n{top}:\n{body}\ndec {counter}; jnz {top}"
        start = f"ror r10, 2; mov {counter}, r10d; and {counter}, 2; jmp {test}"
        return f"{start}\n{top}:\n{body}\n{test}: dec {counter}; jns {top}"

    def switch(self, depth):
        table, end = self.label(), self.label()
        targets = [self.label() for _ in range(3)]
        lines = [f"ror r10, 2; mov eax, r10d; and eax, 3; cmp eax, 2; ja {end}"]
        if self.position_independent:
            lines.append(f"lea rdx, [rip+{table}]; movsxd rax, dword ptr [rdx+rax*4]")
            lines.append("add rax, rdx; jmp rax")
            entries = [f".long {target} - {table}" for target in targets]
        else:
            lines.append(f"jmp [{table}+rax*8]")
            entries = [f".quad {target}" for target in targets]
        lines += [".pushsection .rodata; .p2align 3", f"{table}:", *entries, ".popsection"]
        for target in targets:
            lines += [f"{target}:", self.block(self.rng.randint(1, 2), depth)]
            if self.rng.random() < 0.6:
                lines.append(f"jmp {end}")
        return "\n".join([*lines, f"{end}:"])


def random_program(seed, count, position_independent):
    """The assembly of `count` cases. A case's name holds the seed that makes it again."""
    parts = [function(name, body) for name, body in HELPERS.items()]
    parts += [f".data\npointer_to_{name}: .quad {name}" for name in HELPERS]
    for number in range(seed, seed + count):
        rng = random.Random(number)
        parts.append(_Function(f"seed_{number}", rng, position_independent).text())
    return "\n".join(parts)
