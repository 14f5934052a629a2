"""Simulated vibration of a ball bearing on a test rig."""

from mskacnn.simulation.dynamics import Shaft
from mskacnn.simulation.parts import Part, simulate, simulate_bearing, simulate_machine
from mskacnn.simulation.rig import Rig

__all__ = ["Part", "Rig", "Shaft", "simulate", "simulate_bearing", "simulate_machine"]
