"""Saves the calls of kernels, watches them for NaN and Inf, and runs saved ones again."""
