"""The tables of families, and the presets that they share."""
