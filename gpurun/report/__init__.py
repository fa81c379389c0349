"""Plans, runs, diffs and comparisons for the terminal, Markdown and HTML."""
