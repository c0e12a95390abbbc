"""Histogram quantization in a space of 2 to 4 channels (Wang, Adalı and Lo, 1997)."""
