"""Finite normal mixtures fitted to histograms, and label relaxation under them."""
