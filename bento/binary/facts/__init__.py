"""What each instruction does to memory and to persistence, in its calling context."""
