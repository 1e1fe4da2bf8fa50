"""How a long job tells its caller how far it has come."""

from collections.abc import Callable

Progress = Callable[[int, int], None]  # the steps done, and their total
