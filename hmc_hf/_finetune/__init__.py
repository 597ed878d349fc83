"""The fine-tuning command."""
