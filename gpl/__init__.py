"""Generative Plan Latents: the method, independent of any policy library or simulator."""

from gpl.errors import Refusal
from gpl.utils.logs import install_default_handler

__all__ = ["Refusal"]

install_default_handler()
