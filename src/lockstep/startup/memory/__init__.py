"""The memory plan: how one rank divides its device among weights, the steps' buffers and the cache."""
