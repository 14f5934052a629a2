"""Gauge studies (measurement system analysis): how much of each value's variance the station and operators add."""
