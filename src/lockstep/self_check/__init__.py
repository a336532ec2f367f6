"""What the engine checks on its own hardware before it serves: its weights, its drafter and its decoding."""
