"""Comparing what two builds of a program make durable, and when."""
