"""An adapter and its base as one checkpoint."""
