"""Lets a test act before each change that the code under test makes to a folder."""

import os

_CHANGES = ("rename", "replace", "link", "symlink", "unlink", "remove", "mkdir", "rmdir", "fsync")


def before_each_step(monkeypatch, act):
    def watched(change):
        def step(*args, **kwargs):
            act()
            return change(*args, **kwargs)

        return step

    for name in _CHANGES:
        monkeypatch.setattr(os, name, watched(getattr(os, name)))


def visible(folder):
    """What a reader finds in it, by name."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def is_tidy(folder):
    return not any(path.is_symlink() or path.name.startswith(".hf") for path in folder.iterdir())
