"""The bar that long work shows on a terminal."""

import contextlib
import time
from collections.abc import Callable, Iterator

_REDRAW_EVERY = 0.1  # seconds


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the share that is done. Only that draws: a thread would disturb what is timed."""
    from rich.console import Console
    from rich.progress import Progress

    console, drawn_at = Console(stderr=True), 0.0
    bar = Progress(
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task(label, total=1.0)

    def show(done: float) -> None:
        nonlocal drawn_at
        if time.monotonic() - drawn_at > _REDRAW_EVERY:
            bar.update(task, completed=max(done, bar.tasks[0].completed), refresh=True)
            drawn_at = time.monotonic()

    with bar:
        yield show
