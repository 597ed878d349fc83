"""What every kind of patch is made of: a module's state, its subclass, its weights and the probes."""
