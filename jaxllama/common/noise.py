"""After one read or write fails, Orbax abandons the others, and each prints a page. The first error says it all."""

import functools
import logging
import sys
import traceback
import warnings
from types import TracebackType
from typing import Any

import absl.logging


def _is_from_abandoned_work(trace: TracebackType | None) -> bool:
    outermost = traceback.extract_tb(trace)[:1]
    return any(library in frame.filename for frame in outermost for library in ("orbax/", "uvloop/", "asyncio/"))


@functools.cache
def hide() -> None:
    report_unraisable, report_uncaught = sys.unraisablehook, sys.excepthook

    def on_unraisable(event: Any) -> None:
        if not _is_from_abandoned_work(event.exc_traceback):
            report_unraisable(event)

    def on_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not _is_from_abandoned_work(trace):
            report_uncaught(kind, error, trace)

    sys.unraisablehook, sys.excepthook = on_unraisable, on_uncaught
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine '.*(serialize|read|load).*' was never awaited")


@functools.cache
def hide_orbax_log() -> None:
    """For a program that is not ours, whose hooks and other logs must stay as they are."""
    absl.logging.get_absl_logger().addFilter(lambda record: "orbax" not in record.pathname)
