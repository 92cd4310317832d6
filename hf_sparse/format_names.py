"""The formats that can be asked for, which the registry in `formats/table.py` is built from.

They stand apart from it so that the command can list and check them without importing torch.
"""

AUTO = "auto"

# On a tie in size, "auto" takes the earlier format.
FORMAT_NAMES = ("2:4", "bitmask", "huffman", "fixed12", "2:4+huffman", "bitmask+huffman")
