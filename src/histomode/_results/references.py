"""The papers that reports cite."""

WANG = "Wang Y, Adalı T, Lo S-CB (1997). Automatic threshold selection using histogram quantization."
RODRIGUEZ = (
    "Rodríguez R (2008). Binarization of medical images based on the recursive application of mean shift "
    "filtering: another algorithm."
)
