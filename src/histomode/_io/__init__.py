"""Readers and writers of image, label and outline files."""
