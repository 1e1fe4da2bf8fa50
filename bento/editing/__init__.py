"""Writing a binary: one path that plans, writes, guards and proves, and what feeds it edits."""
