"""Runs in, constants out."""
