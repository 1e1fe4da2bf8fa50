"""Running the workload once, and what it did: its writes, its barriers and its operations."""
