"""`bento repair`: adds the flushes and fences that crash tests show to be missing."""
