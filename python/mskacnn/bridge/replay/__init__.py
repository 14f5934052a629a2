"""Replay of recordings to a server, as stations would send them."""
