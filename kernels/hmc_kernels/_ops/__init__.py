"""The operators: their contracts, fake kernels and autograd, written once above the backends."""
