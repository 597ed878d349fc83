"""What an operator is made of: its declaration, quantized and LoRA weights, dispatch, and one comparison."""
