"""Manual corrections, stored separately from the automatic result and replayed on it."""
