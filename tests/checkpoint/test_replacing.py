"""A folder has all of its old files or all of the new ones, whichever step fails."""

import errno
import itertools
import os
import signal

import pytest

from hf_sparse.checkpoint.replacing import replacing
from tests.support.steps import before_each_step, is_tidy, visible

OLD = {"config.json": b"old", "same": b"old", "stale": b"old", "notes": b"mine"}
WRITTEN = {"config.json": b"new", "same": b"new", "added": b"new"}
NEW = WRITTEN | {"notes": b"mine"}


def fill(folder, files=OLD):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def replace(folder, on_switch=lambda: None):
    with replacing(folder) as replacement:
        fill(replacement.new, WRITTEN)
        replacement.commit({"stale"}, on_switch)


def at_step(number, act):
    steps = itertools.count()
    return lambda: act() if next(steps) == number else None


def refusing(code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_kill_at_any_step_leaves_one_or_the_other_and_the_next_save_clears_up(
    monkeypatch, tmp_path
):
    outcomes = []
    for number in itertools.count():
        folder = fill(tmp_path / str(number))
        if (child := os.fork()) == 0:
            try:
                kill = at_step(number, lambda: os.kill(os.getpid(), signal.SIGKILL))
                before_each_step(monkeypatch, kill)
                replace(folder)
            finally:
                os._exit(0)
        was_killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        outcomes.append([OLD, NEW].index(found := visible(folder)))
        with replacing(folder):
            pass
        assert visible(folder) == found and is_tidy(folder)
        if not was_killed:
            break
    assert outcomes == sorted(outcomes) and min(outcomes.count(0), outcomes.count(1)) > 5


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr)
def test_an_error_at_any_step_leaves_one_or_the_other(error, has_links, monkeypatch, tmp_path):
    outcomes, failures = set(), []

    def fail():
        failures.append(error)
        raise error

    for number in itertools.count():
        folder, switches = fill(tmp_path / str(number)), []
        with monkeypatch.context() as patch:
            if not has_links:
                patch.setattr(os, "link", refusing(errno.EPERM))
            before_each_step(patch, at_step(number, fail))
            try:
                replace(folder, lambda switches=switches: switches.append(True))
            except type(error):
                outcomes.add(len(switches))
        assert visible(folder) == [OLD, NEW][len(switches)]
        replace(folder)
        assert visible(folder) == NEW and is_tidy(folder)
        if len(failures) == number:
            break
    assert 0 in outcomes and number > 10


def test_the_folder_stays_itself_and_a_linked_file_is_not_written_through(monkeypatch, tmp_path):
    folder, blob = fill(tmp_path / "real"), fill(tmp_path / "blobs") / "same"
    (folder / "same").unlink()
    (folder / "same").symlink_to("../blobs/same")
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(folder)
    seen = []
    before_each_step(monkeypatch, lambda: seen.append(visible(folder)))
    replace(tmp_path / "link")
    assert all(state in (OLD, NEW) for state in seen) and blob.read_bytes() == b"old"
    assert sorted(os.listdir()) == sorted(NEW) and (tmp_path / "link").is_symlink()  # noqa: PTH208
