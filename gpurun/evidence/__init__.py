"""The run folder, its journal and ledger, and the archive."""
