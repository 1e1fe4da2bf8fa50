"""Two writers of one edit plan: `native` and `e9patch`."""
