"""Smoothing by mean shift."""
