import sqlite3

import pytest


@pytest.fixture(autouse=True)
def unsynced_cache(monkeypatch):
    """Spares the cache of thumbnails its waits for the disk, which would take longer than most tests."""
    connect = sqlite3.connect

    def unsynced(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA synchronous = OFF")
        return database

    monkeypatch.setattr(sqlite3, "connect", unsynced)
