"""The mean-shift filter of Rodríguez (2008), as a single pass and recursively."""
