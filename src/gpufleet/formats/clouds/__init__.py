"""Clouds and their prices: the section of a fleet file, and price catalogues."""
