"""Measurements of label images: object tables, outlines, comparison and hot spots."""
