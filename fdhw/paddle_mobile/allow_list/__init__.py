"""What paddle-mobile computes as Paddle does. Nothing else reaches the library."""
