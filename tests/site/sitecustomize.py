"""Every Python that a test starts runs this. Collecting garbage is a quarter of the time that torch takes to load."""

import atexit
import gc

gc.set_threshold(50_000, 20, 20)
atexit.register(gc.freeze)
