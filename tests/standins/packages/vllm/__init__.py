"""Only a name, so that the runner finds vLLM installed. `verl_on_cpu` does the generating."""
