"""Which pages of the cache are held by whom, and the prefix tree that finds them again."""
