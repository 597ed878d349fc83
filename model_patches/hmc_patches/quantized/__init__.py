"""Modules whose weights are frozen and quantized: how they hold them, run, and map to a checkpoint's keys."""
