"""Speculative decoding: the drafters, and the policy that chooses how deep they draft."""
