import facet_dask

project = "facet-dask"
release = facet_dask.__version__
copyright = "the facet-dask developers"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_click",
]
# The folders hold tables that the pipelines write and the pages include.
exclude_patterns = ["_build", "benchmarks/*", "guide/*", "quality/*", "reproductions/*"]
html_theme = "furo"
default_role = "code"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_preserve_defaults = True
myst_heading_anchors = 2
napoleon_use_ivar = True
napoleon_use_rtype = False

# These sites name a page after its object, so the manual links to them without a network.
PAGES = {
    "anndata": "https://anndata.readthedocs.io/en/stable/generated/{}.html",
    "scanpy": "https://scanpy.readthedocs.io/en/stable/generated/{}.html",
    "pandas": "https://pandas.pydata.org/docs/reference/api/{}.html",
    "matplotlib": "https://matplotlib.org/stable/api/_as_gen/{}.html",
}


def link_to_other_projects(app, env, node, content):
    from docutils.nodes import reference

    # A class is documented without the private modules that hold it.
    parts = [part for part in node["reftarget"].split(".") if not part.startswith("_")]
    parts = {"AnnData": ["anndata", "AnnData"], "DataFrame": ["pandas", "DataFrame"]}.get(
        parts[-1] if parts else "", parts
    )
    if parts and parts[0] in PAGES:
        return reference("", "", content, refuri=PAGES[parts[0]].format(".".join(parts)))
    return None


def setup(app):
    app.connect("missing-reference", link_to_other_projects)
