"""One function for each command. They return results and never print or exit."""
