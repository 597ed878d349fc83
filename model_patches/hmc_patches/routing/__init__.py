"""Where a model routes: its blocks of experts, their gates and selection biases, and its calls."""
