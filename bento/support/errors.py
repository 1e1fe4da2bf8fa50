class BentoError(Exception):
    """Bad usage or input. The message is one line that names the cause."""
