"""What is checked before a launch. `preflight` runs them all."""
