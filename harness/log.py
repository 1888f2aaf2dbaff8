"""Where `logging` goes during a run: INFO to the terminal, and everything to debug.log."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

FILE_NAME = "debug.log"

_TERMINAL_FORMAT = logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S")
_FILE_FORMAT = logging.Formatter("%(asctime)s pid %(process)d %(levelname)s %(name)s: %(message)s")


class _LogHandler(logging.Handler):
    """Writes each record in one call, so that the processes of a run can share a descriptor."""

    def __init__(self, descriptor: int, clean: Callable[[str], str]) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._clean = clean

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a closed pipe or a full disk must not change a verdict
            os.write(self._descriptor, f"{self._clean(self.format(record))}\n".encode())


@contextlib.contextmanager
def logging_to(folder: Path, clean: Callable[[str], str]) -> Iterator[Callable[[], None]]:
    """Log to standard error and to the run's folder inside this block. `clean` hides the secrets.

    Yields a function that ends the logging to standard error.
    """
    # It stands in for the root logger. pytest adds its handlers, such as --log-file's, to the root and to
    # any logger that does not propagate, and they would get the text with its secrets.
    top = logging.Logger("npu-matrix")
    with contextlib.ExitStack() as stack:

        def add(descriptor: int, level: int, formatter: logging.Formatter) -> logging.Handler:
            stack.callback(os.close, descriptor)
            handler = _LogHandler(descriptor, clean)
            handler.setLevel(level)
            handler.setFormatter(formatter)
            top.addHandler(handler)
            return handler

        folder.mkdir(parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        add(os.open(folder / FILE_NAME, flags, 0o666), logging.DEBUG, _FILE_FORMAT)
        # A copy, since pytest redirects 2 while a check runs.
        terminal = add(os.dup(2), logging.INFO, _TERMINAL_FORMAT)
        logger = logging.getLogger("harness")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.DEBUG)
        stack.callback(setattr, logger, "parent", logger.parent)
        logger.parent = top
        yield lambda: top.removeHandler(terminal)
