"""The benchmark suites. `python -m bench --help` lists them."""
