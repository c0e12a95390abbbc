"""Counting vessels in a stained section."""
