"""Show the active handlers the part of the model that isn't integrated, and take their values."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from numpyro_ode.sites.marginalize.coordinates import Site, centre, shape_of, step_of
from numpyro_ode.sites.marginalize.survey import Call, Survey, check_plate, is_unobserved


class Outside(NamedTuple):
    inputs: dict[str, Array]
    """The values of the kept sites and the params."""
    given: dict[str, Array]
    """Those of them that are data: conditioned on from outside, or discrete."""
    start: Array
    """Where the search for the latents starts."""


class _Integrated(dist.MaskedDistribution):
    """Stands for a prior that depends on a latent. Only its support is right."""

    def __init__(self, base_dist: dist.Distribution) -> None:
        super().__init__(base_dist, False)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        raise NotImplementedError(
            "A site that depends on a marginalised site has no value, and the marginal model can't "
            "draw one. If it is an observation, pass its data: `Predictive` then draws the latents "
            "given the data, and the original model can predict from those draws."
        )


class _Finished(Exception):
    """Every site that matters has been seen, so the rest of the model needn't run."""


class _Screen(Messenger):
    """Hide sites by name, since the factors that samplers add pass through here too."""

    def __init__(self, survey: Survey) -> None:
        super().__init__()
        self._hidden = survey.hidden
        self._wanted = {*survey.inputs, *survey.shown, *survey.layout.by_name}
        self._names: list[str | None] = []  # As they were before outer handlers changed them.
        self.sites: dict[str, Site] = {}

    def process_message(self, msg: Site) -> None:
        self._names.append(msg.get("name"))
        if msg["type"] != "plate" and msg.get("name") in self._hidden:
            msg["stop"] = True

    def postprocess_message(self, msg: Site) -> None:
        name = self._names.pop()
        if msg["type"] == "plate":
            check_plate(msg)
        elif name in self._wanted:
            self.sites[name] = msg
            if len(self.sites) == len(self._wanted) and not self._names:
                raise _Finished(self)


def show(call: Call, survey: Survey, starts: dict[str, Any]) -> Outside:
    """Run the model with the latents at `starts`, or else at the centres of their priors."""
    latents = survey.layout.by_name

    def choose(site: Site) -> Array | None:
        if not is_unobserved(site):
            return None
        name = site["name"]
        if name in survey.children:
            site["fn"] = _Integrated(site["fn"])
        if name not in latents:
            return None
        if name not in starts:
            return latents[name].value(site, centre(site, latents[name].transform(site)))
        value, step = jnp.asarray(starts[name], float), step_of(site)
        if step is not None and value.ndim > len(shape_of(site)):
            value = value[step]
        return jnp.broadcast_to(value, shape_of(site))

    screen = _Screen(survey)
    try:
        with screen:
            handlers.substitute(call, substitute_fn=choose)()
    except _Finished as finished:
        if finished.args[0] is not screen:  # It is that of a marginal model around this one.
            raise
    sites = screen.sites
    inputs = {name: sites[name]["value"] for name in survey.inputs}
    given = {name: value for name, value in inputs.items() if _is_data(sites[name])}
    start = [latents[name].transform(sites[name]).inv(sites[name]["value"]) for name in latents]
    return Outside(inputs, given, jnp.concatenate([jnp.ravel(part) for part in start]))


def _is_data(site: Site) -> bool:
    return site["type"] == "sample" and (site["is_observed"] or site["fn"].support.is_discrete)
