"""Signatures, docstrings, flags and stored parameters all agree with the table of options."""

import doctest
import inspect
import re
import subprocess
import sys

import matplotlib.pyplot as plt
import pytest
from support import fitted

import facet_dask as fd
from facet_dask._options.table import OPTIONS, DataOptions, MethodOptions, ReadOptions
from facet_dask.cli import main
from facet_dask.estimators._base import SPELLINGS

MODULES = [fd.pp, fd.tl, fd.get, fd.pl]
PUBLIC = {
    f"{module.__name__}.{name}": found
    for module in (fd, *MODULES)
    for name in module.__all__
    if callable(found := getattr(module, name)) and name not in {"FacetError", "FacetWarning"}
}
# These take a list of values, or a number alone, or mean something else by the name.
OWN_DEFAULTS = {
    ("tune", "n_comps"),
    ("tune", "genes_per_comp"),
    ("select_genes", "n_top_genes"),
    ("ASPCA", "n_components"),
    ("ASPCA", "gamma"),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_defaults_are_those_of_the_table(name):
    table = OPTIONS | {theirs: OPTIONS[ours] for ours, theirs in SPELLINGS.items()}
    for parameter in inspect.signature(PUBLIC[name]).parameters.values():
        if parameter.name in table and (PUBLIC[name].__name__, parameter.name) not in OWN_DEFAULTS:
            assert parameter.default == table[parameter.name].default, parameter.name


@pytest.mark.parametrize(
    ("function", "groups", "without"),
    [
        (fd.tl.facet, [DataOptions, MethodOptions], []),
        (fd.tl.plan, [DataOptions, MethodOptions], []),
        (fd.tl.path, [DataOptions, MethodOptions], []),
        (fd.tl.tune, [DataOptions, MethodOptions], ["gamma"]),
        (fd.tl.aspca, [DataOptions], []),
        (fd.pp.select_genes, [DataOptions], []),
        (fd.read, [ReadOptions], []),
        (fd.read_joint, [ReadOptions], []),
    ],
)
def test_a_function_takes_every_option_of_its_groups(function, groups, without):
    wanted = {name for group in groups for name in group.table()}
    assert wanted - set(inspect.signature(function).parameters) == set(without)


def test_every_option_of_a_fit_is_a_flag_and_is_stored(counts):
    options = DataOptions.table() | MethodOptions.table()
    assert options.keys() <= {param.name for param in main.commands["run"].params}
    stored = fitted(counts).uns["facet"]["params"]
    assert {name for name, option in options.items() if option.default is not None} <= set(stored)


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_every_parameter_and_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(PUBLIC[name])
    headings = re.findall(r"^\**(\w[\w, ]*)\n    ", text.split("Parameters\n")[1], re.M)
    described = {word for heading in headings for word in heading.split(", ")}
    assert set(inspect.signature(PUBLIC[name]).parameters) <= described
    assert inspect.isclass(PUBLIC[name]) or "\nReturns\n" in text
    examples = doctest.DocTestParser().get_doctest(text, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(examples)
    plt.close("all")
    assert attempted
    assert not failed


def test_help_imports_nothing_heavy():
    code = "import sys, facet_dask.cli; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
