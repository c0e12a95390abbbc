"""Histograms, and thresholds chosen from them (Wang, Adalı and Lo, 1997)."""
