"""The published methods, on arrays. This package does no file I/O."""
