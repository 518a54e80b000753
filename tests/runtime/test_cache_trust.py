"""The cache holds code, so nothing is read from it that another user could have written."""

import os

import pytest

from jaxmm.common.cache import DiskCache
from jaxmm.tuning.marks import Mark, RunMarks

ANOTHER_USER = 54321
PLACES = {
    "the cache": lambda entry: entry.parent.parent,
    "its folder": lambda entry: entry.parent,
    "the entry": lambda entry: entry,
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXMM_CACHE_DIR", str(tmp_path / "cache"))
    return DiskCache("programs")


def only_entry(cache):
    cache.write("key", b"code")
    [entry] = cache.folder.iterdir()
    return entry


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_what_everyone_can_write_is_not_read_and_costs_one_warning(cache, caplog, place):
    exposed = place(only_entry(cache))
    exposed.chmod(0o777)
    assert cache.read("key") is cache.read("key") is None
    cache.write("key", b"code")
    [warning] = caplog.messages
    assert warning.startswith(f"{exposed} can be written by everyone")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_what_another_user_owns_is_not_read(cache, caplog, place):
    theirs = place(only_entry(cache))
    os.chown(theirs, ANOTHER_USER, -1)
    assert cache.read("key") is None
    [warning] = caplog.messages
    assert warning.startswith(f"{theirs} belongs to another user")


@pytest.mark.skipif(os.geteuid() != 0, reason="the files must be root's")
def test_any_user_reads_what_root_has_stored(cache, monkeypatch):
    only_entry(cache)
    monkeypatch.setattr(os, "geteuid", lambda: ANOTHER_USER)
    assert cache.read("key") == b"code"


def test_a_group_may_write_as_on_a_kubernetes_volume(cache, caplog):
    entry = only_entry(cache)
    for place in PLACES.values():
        place(entry).chmod(0o770)
    assert cache.read("key") == b"code" and not caplog.messages


def test_a_lax_umask_does_not_expose_a_new_cache(cache, caplog):
    before = os.umask(0)
    try:
        cache.write("key", b"code")
    finally:
        os.umask(before)
    assert cache.read("key") == b"code" and not caplog.messages


def test_a_warm_ups_mark_is_not_unpickled_from_an_exposed_folder(cache):
    marks = RunMarks(cache.folder, "a model")
    with pytest.raises(KeyboardInterrupt), marks.running(Mark(["hung"], None)):
        raise KeyboardInterrupt
    for mode, expected in ((0o777, []), (0o700, [Mark(["hung"], None)])):
        cache.folder.chmod(mode)
        with marks.left_behind() as found:
            assert found == expected
