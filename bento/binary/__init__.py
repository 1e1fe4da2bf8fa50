"""Reading a binary: ELF, the instruction set, control flow and facts. It knows no rule."""
