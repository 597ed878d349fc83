"""What the backends for accelerators share: limits for each call, and a check of each kernel at first use."""
