"""The only code that uses Numba or llvmlite internals."""
