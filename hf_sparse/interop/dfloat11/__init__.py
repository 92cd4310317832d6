"""DFloat11 (Zhang et al., 2025). docs/foreign.md describes what is read and written."""
