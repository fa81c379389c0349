"""From YAML to a checked spec and a snapshot of its sources."""
