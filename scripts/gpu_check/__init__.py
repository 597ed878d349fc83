"""Checks the Triton backend on this GPU, in parts that each end within 8 minutes."""
