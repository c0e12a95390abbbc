"""The output directory: its JSON files, locks, tables and report."""
