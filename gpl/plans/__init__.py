"""Plan formats: encodings of a demo's future as a vector."""

from gpl.plans import autoencoder, sketch  # noqa: F401  Each registers its format in `PLAN_FORMATS`.
