"""Back ends: the only code that knows the hardware."""
