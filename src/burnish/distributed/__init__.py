"""Several processes as one run, on torch.distributed."""
