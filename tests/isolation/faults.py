"""Functions for child processes to run, and a view of the processes. It imports little."""

import os
import signal
import sys
import time
from pathlib import Path

from jaxmm.media import image_decoder
from jaxmm.outputs import grammar_child

FATAL_SIZE = (13, 13)
FATAL_TOKEN = ord("!")


def echo(state, value):
    return value


def modules(state):
    return list(sys.modules)


def crash(state, *_):
    os.kill(os.getpid(), signal.SIGSEGV)


def be_killed(state, *_):
    os.kill(os.getpid(), signal.SIGKILL)


def spin(state, *_):
    return sum(range(10**15))  # in C, holding the GIL


def hang(state, *_):
    time.sleep(600)


def allocate(state, size):
    return len(bytes(size))


def run_out_of_memory(state, *_):
    raise MemoryError


def decode_or_crash(formats, length, pillow, least, real=image_decoder.decode):
    if image_decoder.read_header(formats, length, pillow).size == FATAL_SIZE:
        crash(formats)
    return real(formats, length, pillow, least)


def advance_or_crash(state, feeds, finished):
    if any(FATAL_TOKEN in tokens for tokens in feeds.values()):
        crash(state)
    return grammar_child.advance(state, feeds, finished)


def advance_or_spin(state, feeds, finished):
    if any(FATAL_TOKEN in tokens for tokens in feeds.values()):
        spin(state)
    return grammar_child.advance(state, feeds, finished)


def count_matchers(state):
    return len(state.matchers)


def descendants(root=None):
    """The ids of the living processes below this one."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent = stat.read_text().rpartition(")")[2].split()[:2]
        except OSError:
            continue
        if state != "Z":
            parents[int(stat.parent.name)] = int(parent)
    found = set()
    level = {root or os.getpid()}
    while level:
        level = {pid for pid, parent in parents.items() if parent in level}
        found |= level
    return found


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
