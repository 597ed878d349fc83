"""Modules whose weights are frozen and packed: how they hold them, run, and map to a checkpoint's keys."""
