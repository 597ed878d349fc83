"""`hmc-hf doctor --verify`: each operator on the device at hand, beside the reference on the CPU."""
