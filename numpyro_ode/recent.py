"""A cache whose keys are made by its caller, as those of arrays and traces must be."""

from collections.abc import Callable, Hashable


class Recent[T]:
    """Keeps the `size` values that were used last."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Hashable, T] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        return self.put(key, self._values[key] if key in self._values else make())

    def put(self, key: Hashable, value: T) -> T:
        self._values.pop(key, None)
        self._values[key] = value
        if len(self._values) > self._size:
            del self._values[next(iter(self._values))]
        return value
