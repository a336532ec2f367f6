"""The step loop, and the process that runs it."""
