"""Backends move jobs to machines and files back."""
