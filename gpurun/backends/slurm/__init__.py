"""Slurm clusters."""

from gpurun.backends.slurm.backend import SlurmBackend

__all__ = ["SlurmBackend"]
