"""Short scripts that take an index through every change of its structure, for crash tests."""

import random
from pathlib import Path

Step = tuple[str, int] | tuple[str, int, int]


def crash_steps(keys: int = 120, seed: int = 0) -> list[Step]:
    """Fill, churn and empty an index.

    Half of the keys differ only in their last byte, so 120 keys make a radix node grow through
    every size. They also resize a hash table twice, and split and merge the leaves of a B+-tree;
    its inner nodes split from about 700 keys.
    """
    chance = random.Random(seed)
    dense = [0x0102030405060000 + number for number in range(keys // 2)]
    sparse = [
        0x0102030405060000 ^ chance.getrandbits(chance.randrange(20, 65))
        for _ in range(keys - len(dense))
    ]
    order = dense + sparse
    chance.shuffle(order)
    steps: list[Step] = []
    for count, key in enumerate(order, 1):
        steps.append(("put", key, chance.getrandbits(64)))
        earlier = order[chance.randrange(count)]
        if count % 8 == 0:
            steps.append(("remove", earlier))
        if count % 4 == 0:
            steps.append(("put", earlier, chance.getrandbits(64)))
    chance.shuffle(order)
    steps += [("remove", key) for key in order]
    return [*steps, ("put", order[0], 1)]


def _as_text(steps: list[Step]) -> str:
    return "".join(" ".join(map(str, step)) + "\n" for step in steps)


def write_script(path: Path, steps: list[Step]) -> Path:
    path.write_text(_as_text(steps))
    return path


if __name__ == "__main__":
    print(_as_text(crash_steps()), end="")
