"""The napari plugin. It uses only the names that `histomode` exports."""
