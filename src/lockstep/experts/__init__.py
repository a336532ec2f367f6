"""Where routed experts lie, on the device or in host memory, and how they move between the two."""
