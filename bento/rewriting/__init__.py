"""Rewriting: rules, the plan and the back ends. It runs no program."""
