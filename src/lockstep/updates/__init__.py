"""Changing a running rank's weights, and giving its memory back for a while. See docs/rollouts.md."""
