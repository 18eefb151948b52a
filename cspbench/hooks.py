"""The hooks that a plugin may implement. They only register; behaviour lives in plain classes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from cspbench.data import Source
    from cspbench.method import Method
    from cspbench.stream import Stream

hookimpl = pluggy.HookimplMarker("cspbench")
hookspec = pluggy.HookspecMarker("cspbench")


@hookspec
def cspbench_methods() -> Iterable[type[Method]]:
    """The methods that this plugin adds."""
    return ()


@hookspec
def cspbench_streams() -> Iterable[Stream]:
    """The streams that this plugin adds."""
    return ()


@hookspec
def cspbench_sources() -> Iterable[Source]:
    """The data sets that this plugin's streams are read from."""
    return ()
