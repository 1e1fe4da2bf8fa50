"""What users meet: the Python API, the command line and the report formats."""
