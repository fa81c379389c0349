"""Oracles, timers and profilers on torch, spawned by the worker."""
