"""On the tests' PYTHONPATH. Collecting garbage while torch is imported, and at exit, takes seconds."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
