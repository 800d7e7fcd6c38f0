"""An engine: built from its source, kept on disk, and loaded on a GPU."""
