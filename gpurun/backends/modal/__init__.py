"""Modal: one Sandbox for each job, with the worker's root on a Volume."""

from gpurun.backends.modal.backend import ModalBackend

__all__ = ["ModalBackend"]
