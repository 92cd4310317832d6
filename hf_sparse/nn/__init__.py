"""Layers that hold a compressed weight. They name no format."""
