"""Tiled processing of images that do not fit in memory, and merging of objects across seams."""
