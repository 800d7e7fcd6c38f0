"""What the build makes from ``drivers/`` and ``stubs/``: CFFI modules and shared libraries."""
