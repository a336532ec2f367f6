"""A Lockstep server beside another engine's, on one machine."""
