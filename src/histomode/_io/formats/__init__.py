"""One module or subpackage per file format. Each defines `FORMAT`, which `registry` lists."""
