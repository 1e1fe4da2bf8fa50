"""Generates small random C and C++ programs for the stepper.

Every address stays in the pool, every loop is bounded, and no result depends on where code lies.
The variable `bits` decides the branches.
"""

_FLUSHES = ["CLFLUSH"] * 8 + ["CLFLUSHOPT", "CLWB"]
_FENCES = ["MFENCE();", "MFENCE();", "SFENCE();"]
_LINKAGES = ["static UNUSED", "static UNUSED NOINLINE", "static UNUSED NOINLINE", "NOINLINE"]
_STRIDES = [1, 4, 8, 16, 24, 32, 32, 48, 64, 64, 64, 96, 128]


def _loop_over(rng, start, size):
    """Flushes within `size` bytes at `start`, or their lines, in some form that people write."""
    step, flush = rng.choice(_STRIDES), rng.choice(_FLUSHES)
    down = f"for (char *p = e - 1; p >= s; p -= {step})"
    loop = rng.choice(
        [
            f"for (char *p = s; p < e; p += {step}) {flush}(p);",
            f"for (char *p = s; p < e; p += {step}) {flush}(p);",
            f"for (char *p = s; p <= e - 1; p += {step}) {flush}(p);",
            f"for (char *p = s; p < e; p += {step}) {flush}(p); if (n) {flush}(e - 1);",
            f"for (char *p = (char *)((word)s & -64); p < e; p += {step}) {flush}(p);",
            f"for (char *p = s; p != s + n / {step} * {step}; p += {step}) {flush}(p);",
            f"for (char *p = s; p + {step} <= e;) {{ p += {step}; {flush}(p - 1); }}",
            f"for (; s + {step} < e; s += {step}) {{ {flush}(s); {flush}(s + {step}); }}",
            f"for (word i = 0; i < n; i += {step}) {flush}(s + i);",
            f"for (int i = 0; i < (int)n; i += {step}) {flush}(&s[i]);",
            f"for (word i = 0; i < n / {step}; i++) {flush}(s + i * {step});",
            f"for (word i = n / {step}; i--;) {flush}(s + i * {step});",
            f"for (long i = n - 1; i >= 0; i -= {step}) {flush}(s + i);",
            f"for (long left = n; left > 0; left -= {step}, s += {step}) {flush}(s);",
            f"if (n) do {{ {flush}(s); s += {step}; }} while (s < e);",
            f"{down} {flush}(p);",
            f"{down} {{ {flush}(p); {rng.choice(_FENCES)} }}",
            f"for (char *p = s; p < e; p += {step}) {{ *p += 1; {flush}(p); }}",
            f"for (char *p = s; p < e; p += {step}) if (*p & 1) {flush}(p);",
            f"for (char *p = s; p < e && (*p & 7); p += {step}) {flush}(p);",
        ]
    )
    return f"{{ word n = {size}; char *s = {start}, *e = s + n; {loop} }}"


def _helper_body(rng, earlier):
    flush, fence = rng.choice(_FLUSHES), rng.choice(_FENCES)
    lines = f"EACH_LINE(line, start, size) {flush}(line);"
    bodies = [
        f"{flush}(start);",
        f"{flush}(start); {fence}",
        fence,
        lines,
        f"{lines} {fence}",
        f"MFENCE(); {lines} MFENCE();",
        f"for (word i = 0; i < size; i += 64) {flush}(start + i); {fence}",
        f"if (size > 8) {{ {fence} }} {flush}(start); if (size > 8) {{ {fence} }}",
        _loop_over(rng, "start", "size"),
        f"{_loop_over(rng, 'start', 'size')} {fence}",
        f"AT(start) += size; {flush}(start);",
        f"{lines} shared[8]++;",
        f"if (shared[1] & 1) return; {lines}",
        "STREAM(start, size);",
        f"word t = __builtin_ia32_rdtsc(); {flush}(start); while (__builtin_ia32_rdtsc() < t) {{}}",
    ]
    for name in earlier:
        bodies += [f"{name}(start, size); {fence}", f"{fence} {name}(start + 8, size);"]
        bodies += [f"{name}(start, size); {rng.choice(earlier)}(start, 8);"]
    return rng.choice(bodies)


class _Function:
    def __init__(self, rng, helpers, callees, label_distances, throws):
        self.rng, self.helpers, self.callees = rng, helpers, callees
        self.label_distances, self.throws = label_distances, throws
        self.locals = [f"v{n}" for n in range(rng.choice([2, 2, 3, 4, 8, 11, 13, 24]))]
        self.places = [(rng.choice(["pm", "pm", "near", "far"]), 0), ("pm", rng.choice([56, 192]))]
        self.names = 0
        self.recovers = False

    def body(self, outermost):
        """Only the outermost function lets an address escape, so that it never dangles."""
        rng = self.rng
        self.recovers = outermost and not self.throws and rng.random() < 0.2
        kind = "volatile word" if self.recovers else "word"
        lines = [f"{kind} bits = input;", "word slots[4] = {input, 1, 0, 3};"]
        lines += [f"{kind} {name} = input * {2 * n + 3};" for n, name in enumerate(self.locals)]
        if rng.random() < 0.08:
            lines.append("volatile char sized[input % 32 + 1]; sized[0] = 1; v0 += sized[0];")
        if self.recovers:
            lines.append(f"if (setjmp(recovery)) {{ {self.block(2, 0)} return v0 + v1; }}")
        lines.append(self.block(rng.randint(2, 4), 2))
        if outermost and rng.random() < 0.25:
            lines.append("shared[16] = (word)&v1; v1 = 1;")
            lines.append(rng.choice(["change_escaped(bits & 1);", "AT(shared[16]) = bits & 1;"]))
            lines.append(f"if (v1) {{ {self.idiom()} }}")
        lines.append(self.idiom())
        lines.append(f"return {' ^ '.join(self.locals)} ^ bits ^ slots[input & 3];")
        return "\n".join(lines)

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def local(self):
        return self.rng.choice(self.locals)

    def address(self):
        base, offset = self.rng.choice(self.places)
        if self.rng.random() < 0.1:
            return f"{base} + ({self.local()} & 0x78)"
        return f"{base} + {offset + self.rng.choice([0, 0, 0, 8, 16, 64])}"

    def size(self):
        return self.rng.choice(["8", "8", "16", "64", "130", f"({self.local()} & 0x88)"])

    def choice(self, count):
        return f"(bits = bits >> 3 | bits << 61) % {count}"

    def block(self, length, depth):
        simple = [(self.store, 3), (self.flush, 3), (self.fence, 2), (self.compute, 2)]
        simple += [(self.idiom, 4), (self.call, 4), (self.copy, 1), (self.flush_loop, 1)]
        simple += [(self.loop_at_an_edge, 3), (self.under_pressure, 2)]
        nested = [(self.branch, 3), (self.loop, 2), (self.switch, 1.2)]
        nested += [(self.try_block, 5) if self.throws else (self.computed_goto, 0.6)]
        nested += [(self.rare_branch, 1.5), (self.leave, 1.5 if self.recovers else 0.4)]
        choices = simple + [(lambda make=make: make(depth - 1), n) for make, n in nested if depth]
        makers, weights = zip(*choices, strict=True)
        return "\n".join(make() for make in self.rng.choices(makers, weights, k=length))

    def store(self):
        at, value = self.address(), self.local()
        return self.rng.choice(
            [
                *[f"AT({at}) = {value};"] * 4,
                f"*({at}) = (char){value};",
                f"AT({at}) += {value};",
                f"STREAM({at}, {value});",
                f"shared[{self.rng.randrange(3)}] = {value};",
                f"{value} += __sync_fetch_and_add(&AT({at}), 1);",
            ]
        )

    def flush(self):
        return f"{self.rng.choice(_FLUSHES)}({self.address()});"

    def fence(self):
        return self.rng.choice(_FENCES)

    def compute(self):
        one, other = self.local(), self.local()
        return self.rng.choice(
            [
                f"{one} = {one} * 29 + {other};",
                f"{one} += AT({self.address()});",
                f"{one} ^= *(volatile word *)&shared[1];",
                f"slots[{one} & 3] = {other}; if (slots[1] == 1) {{ {self.flush()} }}",
            ]
        )

    def idiom(self):
        """What real code does, so that the rules often apply."""
        addresses = [self.address() for _ in range(self.rng.randint(1, 3))]
        stores = [f"AT({address}) = {self.local()};" for address in addresses]
        helper = self.rng.choice(self.helpers)
        form = self.rng.choice(["CLFLUSH({});", "CLFLUSH({});", helper + "({}, 8);"])
        flushes = [form.format(address) for address in addresses]
        before, after = (self.rng.choice(["", self.fence()]) for _ in range(2))
        return " ".join([*stores, before, *flushes, after])

    def flush_loop(self):
        flush = self.rng.choice(_FLUSHES)
        return f"EACH_LINE(line, {self.address()}, {self.size()}) {flush}(line);"

    def loop_at_an_edge(self):
        """A flush one line too far then faults."""
        size = self.rng.choice([self.size(), f"({self.local()} & 0xbf)", "96", "128"])
        start = self.rng.choice(["POOL_START(pm)", "POOL_END(pm) - n", "POOL_END(pm) - n", "near"])
        fence = self.rng.choice(["", *_FENCES])
        return f"{self.store()} {_loop_over(self.rng, start, size)} {fence}"

    def under_pressure(self):
        """Values stay in registers across the flushes, as many as the compiler dares."""
        kept = ", ".join(f'"+r"({name})' for name in self.locals[:11])
        hold = "" if self.recovers else f'__asm__ volatile("" : {kept});'
        first, second = self.address(), self.address()
        middle = self.rng.choice(
            [
                self.idiom(),
                self.call(),
                f"AT({first}) = 1; keeping({first}, {second});",
                f"if ({self.choice(2)}) {{ rare(1); {hold} {self.idiom()} }}",
            ]
        )
        return f"{hold} {middle} {hold}"

    def try_block(self, depth):
        """gcc moves the arms that throw, and the landing pads, to a cold part."""
        throws = [f"THROW({self.local()});", f"throw_if_odd({self.local()}); break;", "break;"]
        arms = [
            f"case {value}: {{ {self.rng.choice([self.store, self.flush, str])()} "
            f"{self.rng.choice(throws)} }}"
            for value in range(self.rng.choice([3, 6, 7]))
        ]
        guard = self.rng.choice(["", f"persists_on_exit guard{{{self.address()}}};"])
        body = f"{guard} {self.idiom()} switch ({self.choice(8)}) {{ {' '.join(arms)} }}"
        return (
            f"{{ bool caught = false; try {{ {body} {self.block(1, 0)} }} "
            f"catch (word thrown) {{ {self.local()} += thrown; caught = true; }} "
            f"if (caught) {{ step_again(); {self.block(1, depth)} }} }}"
        )

    def call(self):
        if self.callees and self.rng.random() < 0.4:
            return f"{self.local()} += {self.rng.choice(self.callees)}(pm, bits, far, near);"
        direct = self.rng.choice(self.helpers)
        pointers = ["chosen", f"helpers[{self.choice(len(self.helpers))}]"]
        return f"{self.rng.choice([direct] * 3 + pointers)}({self.address()}, {self.size()});"

    def copy(self):
        to, size = self.address(), self.size()
        copy = self.rng.choice(
            [
                f"__builtin_memcpy({to}, pm + 1024, {size});",
                f"__builtin_memmove({to}, pm + 24, {size});",
                f"__builtin_memset({to}, (int){self.local()}, {size});",
            ]
        )
        return f"{copy} {self.rng.choice(self.helpers)}({to}, {size});"

    def branch(self, depth):
        other = f" else {{ {self.block(1, depth)} }}" if self.rng.random() < 0.5 else ""
        return f"if ({self.choice(2)}) {{ {self.block(self.rng.randint(1, 2), depth)} }}{other}"

    def rare_branch(self, depth):
        """gcc moves a block that calls a cold function to a part of its own."""
        return f"if ({self.choice(2)}) {{ rare({self.local()}); {self.block(1, depth)} }}"

    def leave(self, depth):
        way = "give_up();" if self.recovers else f"return {self.local()};"
        return f"if ({self.choice(3)} == 0) {{ {self.flush()} {way} }}"

    def loop(self, depth):
        i, bound = self.name("i"), self.rng.choice(["2", "3", "(input >> 9) % 4"])
        helper = self.rng.choice([*self.helpers, "chosen"])
        body = self.rng.choice([self.block(2, depth), f"{helper}(pm + 64 * {i}, 8);"])
        return f"for (word {i} = 0; {i} < {bound}; {i}++) {{ {body} }}"

    def switch(self, depth):
        arms = [
            f"case {value}: {{ {self.block(1, 0)} {self.rng.choice(['break;', 'break;', ''])} }}"
            for value in sorted(self.rng.sample(range(7), 5))
        ]
        return f"switch ({self.choice(self.rng.choice([7, 8]))}) {{ {' '.join(arms)} }}"

    def computed_goto(self, depth):
        """Through addresses, with or without a hole, or through distances from a label."""
        table, labels = self.name("table"), [self.name("label") for _ in range(2)]
        first, second = labels
        jumps = [
            f"static void *{table}[] = {{&&{first}, &&{second}}}; goto *{table}[INDEX];",
            f"static void *const {table}[] = {{&&{first}, 0, &&{second}}};"
            f" goto *{table}[2 * (INDEX)];",
        ]
        if self.label_distances:
            jumps.append(
                f"static const int {table}[] = {{0, &&{second} - &&{first}}};"
                f" goto *(&&{first} + {table}[INDEX]);"
            )
        jump = self.rng.choice(jumps).replace("INDEX", self.choice(2))
        arms = " ".join(f"{label}: {{ {self.block(1, depth)} }}" for label in labels)
        return f"{{ {self.flush()} {jump} {arms} }}"


def random_source(rng, label_distances, throws):
    """`label_distances` is false where two labels of a function may lie in different sections.
    A program that `throws` is C++."""
    helpers, callees, parts = [], [], ['#include "random.h"']
    for number in range(rng.randint(1, 3)):
        head = f"{rng.choice(_LINKAGES)} void helper{number}(UNUSED char *start, UNUSED word size)"
        parts.append(f"{head} {{ {_helper_body(rng, helpers)} }}")
        helpers.append(f"helper{number}")
    parts.append(f"static helper *const helpers[] UNUSED = {{{', '.join(helpers)}}};")
    parts.append(f"helper *chosen = {rng.choice(helpers)};")
    parts.append(
        "static UNUSED NOINLINE KEEPS_REGISTERS void keeping(char *one, char *other) "
        f"{{ CLFLUSH(one); CLFLUSH(other); {rng.choice(['', *_FENCES])} }}"
    )
    if rng.random() < 0.3:
        head = f"{rng.choice(_LINKAGES)} long inner(char *pm, word input, char *near, char *far)"
        body = _Function(rng, helpers, [], label_distances, throws).body(outermost=False)
        parts.append(f"{head} {{\n{body}\n}}")
        callees.append("inner")
    body = _Function(rng, helpers, callees, label_distances, throws).body(outermost=True)
    return "\n".join([*parts, f"CASE(outer) {{\n{body}\n}}\n"])
