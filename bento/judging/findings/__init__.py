"""From a trace to counts by site, and to findings ranked by estimated cost."""
