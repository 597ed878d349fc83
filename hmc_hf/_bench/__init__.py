"""The benchmark behind `hmc-hf bench`."""
