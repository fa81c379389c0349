"""From a spec and offers to a frozen plan. Pure."""
