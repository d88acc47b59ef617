"""`--engine`: another program that mmtool starts, captions through as a server, and stops."""
