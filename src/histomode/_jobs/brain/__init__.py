"""Brain tissue classes from a skull-stripped MR scan."""
