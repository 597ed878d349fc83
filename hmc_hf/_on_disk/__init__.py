"""`max_resident`: frozen experts that stay in the checkpoint's files."""
