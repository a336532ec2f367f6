"""The engine's processes: starting them, and the messages between them. Rank 0 schedules for every rank."""
