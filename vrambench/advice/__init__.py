"""Searches over jobs: what to change, and what to measure next."""
