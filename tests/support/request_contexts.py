"""Request contexts that need no fitted run."""

from gpl.nn.normalization import Normalizer
from gpl.plans.space import PlanSpace
from gpl.requests.context import RequestContext

MODES = ("left", "right", "pick and place", "near side")


def make_request_context(dimension_names=("x", "y")):
    """Return a context with `MODES`, whose plan dimensions have mean 0 and standard deviation 0.1."""
    plan_size = len(dimension_names)
    space = PlanSpace(
        about="a test",
        names=dimension_names,
        scale=Normalizer(center=[0] * plan_size, spread=[0.1] * plan_size),
        varying=range(plan_size),
        modes=MODES,
        tasks=(),
    )
    return RequestContext(space)
