"""The stellar halo's density, fitted through a survey's selection function."""

from astroinfer_halo.options import register

__all__ = ["register"]
