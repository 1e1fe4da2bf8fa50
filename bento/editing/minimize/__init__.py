"""`bento minimize`: removes the flushes and fences whose loss no crash test minds."""
