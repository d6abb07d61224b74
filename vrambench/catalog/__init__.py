"""What is known beforehand: models, GPUs, workloads and how each library version behaves."""
