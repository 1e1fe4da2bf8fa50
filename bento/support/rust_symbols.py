"""Rust's `_R` symbols, by the grammar in the rustc book's "v0 Symbol Format"."""

import re
import string
from collections.abc import Callable

_DIGITS = string.digits + string.ascii_lowercase + string.ascii_uppercase
_BASIC = "i8 bool char f64 str f32 u8 isize usize i32 u32 i128 u128 _ i16 u16 () ... i64 u64 !"
_BASIC_TYPES = dict(zip("abcdefhijlmnopstuvxyz", _BASIC.split(), strict=True))
_NAMESPACES = {"C": "closure", "S": "shim"}
_LENGTH, _CONSTANT = re.compile(r"(u?)(0|[1-9]\d*)_?"), re.compile(r"(\w)(n?)([0-9a-f]*)_")
# References to earlier parts can double a name at each step.
_MOST_STEPS = 20_000


def demangle_rust(symbol: str) -> str:
    """Without lifetimes. A symbol that is not understood is returned as it is."""
    try:
        return _Parser(symbol[2:]).path(is_value=True) if symbol.startswith("_R") else symbol
    except (ValueError, IndexError, RecursionError):
        return symbol


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at, self._steps = text, 0, 0

    def path(self, is_value: bool = False) -> str:
        match tag := self._next():
            case "C":
                self._optional_number("s")
                return self._name()
            case "N":
                namespace, parent = self._next(), self.path(is_value)
                number, name = self._optional_number("s"), self._name()
                if namespace.isupper():
                    kind = _NAMESPACES.get(namespace, namespace)
                    name = f"{{{kind}{':' if name else ''}{name}#{number}}}"
                return f"{parent}::{name}" if name else parent
            case "M" | "X" | "Y":
                if tag != "Y":  # Where the impl stands.
                    self._optional_number("s")
                    self.path()
                return f"<{self._type()}>" if tag == "M" else f"<{self._type()} as {self.path()}>"
            case "I":
                generic, arguments = self.path(is_value), ", ".join(self._list(self._argument))
                return f"{generic}{'::' if is_value else ''}<{arguments}>"
            case "B":
                return self._earlier(lambda: self.path(is_value))
        raise ValueError(tag)

    def _type(self) -> str:
        match tag := self._next():
            case "A":
                return f"[{self._type()}; {self._constant()}]"
            case "S":
                return f"[{self._type()}]"
            case "T":
                parts = self._list(self._type)
                return f"({', '.join(parts)}{',' if len(parts) == 1 else ''})"
            case "R" | "Q" | "P" | "O":
                self._optional_number("L")
                return {"R": "&", "Q": "&mut ", "P": "*const ", "O": "*mut "}[tag] + self._type()
            case "F":
                return self._function_type()
            case "D":
                self._optional_number("G")
                traits = self._list(self._trait)
                self._optional_number("L")
                return f"dyn {' + '.join(traits)}"
            case "B":
                return self._earlier(self._type)
        if tag in _BASIC_TYPES:
            return _BASIC_TYPES[tag]
        self._at -= 1
        return self.path()

    def _function_type(self) -> str:
        self._optional_number("G")
        start = "unsafe " if self._take("U") else ""
        if self._take("K"):
            start += f'extern "{"C" if self._take("C") else self._name()}" '
        parameters, result = ", ".join(self._list(self._type)), self._type()
        return f"{start}fn({parameters})" + ("" if result == "()" else f" -> {result}")

    def _trait(self) -> str:
        trait = self.path()
        while self._take("p"):
            start = f"{trait[:-1]}, " if trait.endswith(">") else f"{trait}<"
            trait = f"{start}{self._name()} = {self._type()}>"
        return trait

    def _argument(self) -> str:
        if self._optional_number("L"):
            return "'_"
        return self._constant() if self._take("K") else self._type()

    def _constant(self) -> str:
        if self._take("B"):
            return self._earlier(self._constant)
        if self._take("p"):
            return "_"
        kind, sign, digits = self._match(_CONSTANT)
        value = int(digits or "0", 16)
        return str(bool(value)).lower() if kind == "b" else str(-value if sign else value)

    def _name(self) -> str:
        is_punycode, length = self._match(_LENGTH)
        name = self._text[self._at : self._at + int(length)]
        self._at += int(length)
        if len(name) != int(length):
            raise ValueError(name)
        return "-".join(name.rsplit("_", 1)).encode().decode("punycode") if is_punycode else name

    def _list(self, item: Callable[[], str]) -> list[str]:
        items = []
        while not self._take("E"):
            items.append(item())
        return items

    def _earlier(self, item: Callable[[], str]) -> str:
        target = self._number()
        after, self._at = self._at, target
        text = item()
        self._at = after
        return text

    def _optional_number(self, tag: str) -> int:
        return self._number() + 1 if self._take(tag) else 0

    def _number(self) -> int:
        if self._take("_"):
            return 0
        value = 0
        while not self._take("_"):
            value = value * len(_DIGITS) + _DIGITS.index(self._next())
        return value + 1

    def _match(self, pattern: re.Pattern[str]) -> tuple[str, ...]:
        if not (found := pattern.match(self._text, self._at)):
            raise ValueError(pattern)
        self._at = found.end()
        return found.groups()

    def _take(self, tag: str) -> bool:
        found = self._text.startswith(tag, self._at)
        self._at += found
        return found

    def _next(self) -> str:
        self._at, self._steps = self._at + 1, self._steps + 1
        if self._steps > _MOST_STEPS:
            raise ValueError("too long")
        return self._text[self._at - 1]
