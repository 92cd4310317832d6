"""The `hf-sparse` command."""
