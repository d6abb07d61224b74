"""YAML, JSON, Hydra and notebooks, read without running them."""
