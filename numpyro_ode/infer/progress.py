"""One progress bar for the stages of a fit, which also times them."""

import threading
import time
from typing import Self

from tqdm.auto import tqdm


class Progress:
    """A bar that Python moves between chunks of work. A callback would slow the compiled loops."""

    def __init__(self, shown: bool) -> None:
        self.seconds: dict[str, float] = {}
        self._bar = tqdm(disable=not shown, unit=" draws", leave=False, bar_format="{desc}")
        self._lock = threading.Lock()
        self._stage, self._began = "", 0.0

    def stage(self, name: str, total: int | None = None) -> None:
        """End the current stage and begin the next."""
        now = time.perf_counter()
        if self._stage:
            key = f"{self._stage.replace('-', '')}_seconds"
            self.seconds[key] = self.seconds.get(key, 0.0) + now - self._began
        self._stage, self._began = name, now
        self._bar.bar_format = None if total else "{desc}{n_fmt} draws [{elapsed}]"
        if name not in ("warm-up", "sampling"):
            self._bar.bar_format = "{desc}[{elapsed}]"
        self._bar.set_description(name, refresh=False)
        self._bar.reset(total)

    def tick(self, count: int) -> None:
        with self._lock:
            self._bar.update(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
