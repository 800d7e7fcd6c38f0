"""What runs an engine: its contexts, their buffers and their graphs."""
