"""What `hmc-hf generate` does with a model."""
