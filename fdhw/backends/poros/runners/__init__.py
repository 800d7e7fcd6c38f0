"""What runs a program: torch on the CPU, torch on a GPU, or an engine."""
