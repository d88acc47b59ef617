"""Calibration data: from sources to records, samples and batches."""
