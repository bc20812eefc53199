"""Gymnasium's environments, episodes in them, and memories of those."""
