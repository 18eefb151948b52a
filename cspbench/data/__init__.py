"""Getting data in: downloading and importing sources, and reading streams from folders."""

from cspbench.data.folder import find_stream
from cspbench.data.source import Download, Source, ensure, source_folder

__all__ = ["Download", "Source", "ensure", "find_stream", "source_folder"]
