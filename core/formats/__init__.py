"""File formats that join the registry through entry points, as another package's would."""
