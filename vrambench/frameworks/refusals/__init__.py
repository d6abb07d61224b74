"""Settings at which verl, vLLM or TRL stops, whatever the memory."""
