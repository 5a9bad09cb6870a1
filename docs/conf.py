"""Sphinx's settings. `make docs` builds the manual."""

from importlib.metadata import version as installed

project = "astroinfer"
author = copyright = "the astroinfer developers"
release = installed("astroinfer")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
smartquotes = False  # it would turn --flags into dashes
default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_ivar = True
highlight_language = "text"
html_theme = "furo"
html_title = project
