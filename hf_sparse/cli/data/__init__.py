"""Reads calibration and evaluation data: text, records, tables, datasets and chats."""
