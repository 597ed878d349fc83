"""One file or folder for each kind of module that is patched."""
