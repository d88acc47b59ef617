"""Back ends: the only code that knows the hardware. `base.py` says what a back end supplies."""
