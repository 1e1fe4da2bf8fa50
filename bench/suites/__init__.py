"""One module a suite: `run(settings) -> Result`, and `OPTIONS` if it has its own."""
