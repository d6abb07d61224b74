"""Manifests, archives, verification and export."""
