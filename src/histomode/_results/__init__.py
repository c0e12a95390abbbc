"""What the jobs share: opening inputs, masks and regions, and the result base classes."""
