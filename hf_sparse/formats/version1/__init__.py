"""Reads version 1 of every format, which is no longer written. See docs/formats/version1.md."""
