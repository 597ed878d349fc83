"""Saves the calls of a backend's functions, watches them for NaN and Inf, and runs saved ones again."""
