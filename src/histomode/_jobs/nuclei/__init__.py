"""Counting nuclei in fluorescence and brightfield images."""
