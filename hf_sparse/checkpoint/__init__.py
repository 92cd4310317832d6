"""The container: safetensors files with payloads, their manifest, checksums and records."""
