"""Every private name of torch, transformers, PEFT and accelerate that we use."""
