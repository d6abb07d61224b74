"""Protocols, seals and campaigns."""
