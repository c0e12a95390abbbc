"""Classes of intensity in any image."""
