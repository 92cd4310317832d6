"""From files to files: compress, decompress, verify, inspect and export."""
