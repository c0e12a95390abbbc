"""Brightfield sections: white point, stain unmixing, tissue and ink detection, and slide reading."""
