"""Choosing the crash states to try, and spending the budget on them."""
