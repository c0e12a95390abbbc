"""The product version."""

VERSION = "0.2.0"
