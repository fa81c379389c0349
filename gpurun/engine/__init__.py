"""The verbs: compile, apply, resume, rerun, verify, compare, gc."""
