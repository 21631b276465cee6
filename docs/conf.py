"""The site that `scripts/docs` builds.

Its source is the root of the repository, so that a link between a page and a notebook is the same
here as on a git host.
"""

import sys
from pathlib import Path

import pyro_mcd

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "_ext"))

project, release = "pyro_mcd", pyro_mcd.__version__
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "command_help",
    "docstrings",
    "front_page",
    "mathml",
]

root_doc = "docs/index"
include_patterns = ["CHANGELOG.md", "docs/*.md", "docs/api/*.rst", "notebooks/*.ipynb"]
exclude_patterns = [".*", "build", "results"]
templates_path = [str(HERE / "_templates")]

myst_enable_extensions = ["dollarmath", "html_image"]
myst_heading_anchors = 4
# A dollar sign beside a space or a digit is money, as it is on a git host.
myst_dmath_allow_space = myst_dmath_allow_digits = False
smartquotes_action = "D"  # Dashes only, since quotes in a docstring are Python's.
nb_execution_mode = "off"
nb_ipywidgets_js = {}

# In a docstring, `name` is a link if the reference has that name, and plain code if not.
default_role = "py:obj"
add_module_names = False
autodoc_typehints = "none"
maximum_signature_line_length = 70
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_math_renderer = "mathml"
html_additional_pages = {"index": "to_front_page.html"}
html_copy_source = html_show_copyright = False
