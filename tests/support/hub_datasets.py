"""Lets the stand-in for the Hub serve datasets, and keeps the `datasets` library on loopback."""

import re
import socket
from urllib.parse import parse_qs

import huggingface_hub
import pytest

from tests.support.hub_server import Handler


class DatasetHandler(Handler):
    """A dataset's routes are a model's, under another prefix."""

    def route(self, method, path):
        path = re.sub("^/datasets/", "/", path.replace("/api/datasets/", "/api/models/"))
        if match := re.fullmatch("/api/models/(.+)/paths-info/([^/]+)", path):
            asked = parse_qs(self.body.decode())["paths"]
            return [entry for entry in self.tree(*match.groups(), "") if entry["path"] in asked]
        return super().route(method, path)

    def tree(self, name, revision, folder):
        files = super().tree(name, revision, folder)
        folders = {file["path"].rpartition("/")[0] for file in files} - {"", folder}
        if "recursive=true" not in self.path.lower() and self.command != "POST":
            files = [file for file in files if file["path"].rpartition("/")[0] == folder]
        return files + [{"type": "directory", "path": path, "oid": "0"} for path in folders]


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    """Gives the library, with an empty cache. Looking up any other host fails the test."""
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "datasets cache")
    look_up = socket.getaddrinfo

    def on_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"{host} was looked up")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
    return library


@pytest.fixture
def dataset_hub(hub, datasets, monkeypatch):
    hub.RequestHandlerClass = DatasetHandler
    settings = {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_OFFLINE": False,
        # The counter and the dataset viewer are on other hosts.
        "HF_UPDATE_DOWNLOAD_COUNTS": False,
        "USE_PARQUET_EXPORT": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(datasets.config, name, value)
    huggingface_hub.HfFileSystem.clear_instance_cache()
    return hub
