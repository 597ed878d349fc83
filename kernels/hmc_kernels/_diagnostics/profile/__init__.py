"""Records which worker ran which stage of which kernel when."""
