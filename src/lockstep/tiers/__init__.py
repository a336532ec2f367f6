"""One rank's part in the cache's lower tiers: its host memory, its copies to and from the device, and its files."""
