"""The NetKet adapter. No other part of the package imports NetKet."""
