"""What a rewrite reports: its sites, and listings of the code before and after."""
