"""Runs a job on the target machine and publishes receipts."""
