"""Samples to values: levels, bands, speed, order tracking, envelope spectra and fault lines."""
