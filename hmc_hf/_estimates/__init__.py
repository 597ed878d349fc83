"""What a model would need and reach on this machine, from its config and its files' headers."""
