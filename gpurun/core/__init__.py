"""What every other package shares. Standard library and bundled modules only."""
