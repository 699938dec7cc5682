"""Models on the Hugging Face Hub and in its cache. Only here does sfumato use the network."""

from sfumato.checkpoint.hub.cache import cached
from sfumato.checkpoint.hub.catalogue import REAL_MODEL, RELEASES, Release, release_named
from sfumato.checkpoint.hub.client import Unreachable
from sfumato.checkpoint.hub.download import Download, complete, fetch_files, look_up, remote_folder
from sfumato.checkpoint.hub.names import Name
from sfumato.checkpoint.hub.pulled import default_model, remember

__all__ = [
    "REAL_MODEL",
    "RELEASES",
    "Download",
    "Name",
    "Release",
    "Unreachable",
    "cached",
    "complete",
    "default_model",
    "fetch_files",
    "look_up",
    "release_named",
    "remember",
    "remote_folder",
]
