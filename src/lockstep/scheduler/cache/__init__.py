"""Which pages of the cache are held by whom, and how a prefix is found again: on the device, the host or the disk."""
