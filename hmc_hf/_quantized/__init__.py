"""Quantized checkpoints: reading them, making them and writing them."""
