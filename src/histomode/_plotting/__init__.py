"""Chart data and overlays."""
