"""The decoding megakernel: a list of stages is recorded from one step, and launched for the later ones."""
