"""From settings to a loaded rank: resolve the flags, plan the memory, load, and take the fingerprint."""
