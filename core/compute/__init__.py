"""Devices, precisions, threads and the memory model. Only `backends/` knows what kind of device it runs on."""
