"""The functions that `vrambench` offers to Python programs."""
