"""One package per job."""
