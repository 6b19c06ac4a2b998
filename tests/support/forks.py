"""Processes that are forked from one that has done their imports, which saves each some seconds."""

import multiprocessing

FORKS = multiprocessing.get_context("forkserver")
_preloaded = []


def preload(*modules):
    """Call it at import: a process has one fork server, which starts with the first fork."""
    _preloaded.extend(modules)
    FORKS.set_forkserver_preload(_preloaded)
