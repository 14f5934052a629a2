"""Definitions common to client and server: messages, their layout, error codes, limits, endpoints and keys."""
