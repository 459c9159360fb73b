"""Mistakes in the use of a primitive."""

from typing import Any

from numpyro.primitives import Messenger


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(
            "As in `numpyro.sample`, the first argument is the site's name, but it is of type "
            f"{type(name).__name__}."
        )


class NoSites(Messenger):
    """Refuse sites in a function that a solver calls many times. `where` names the function."""

    def __init__(self, where: str) -> None:
        super().__init__()
        self._where = where

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic") and msg["name"]:
            raise RuntimeError(
                f"{self._where} holds the site '{msg['name']}'. Sample unknowns in the model "
                "itself and pass them in. To solve an ODE inside a function, use `ode.solve`."
            )
