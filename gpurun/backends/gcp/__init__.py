"""Google Cloud: Compute Engine, Cloud Run jobs and TPU VMs, over one bucket layout and one agent."""
