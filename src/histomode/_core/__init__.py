"""What every layer shares: the image type, errors, option validation and the thread pool."""
