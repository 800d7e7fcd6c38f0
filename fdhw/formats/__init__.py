"""Readers of model files. None needs a vendor library, and none runs code from a file."""
