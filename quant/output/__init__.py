"""What a calibration writes: tables, the plot and the serving engines' formats."""
