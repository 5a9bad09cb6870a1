"""Radial-velocity orbits for astroinfer."""
