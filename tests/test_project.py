"""The notebooks run, and all that is generated from them is current."""

import ast
import multiprocessing
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbdev.test
import pytest
import torch

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(p for p in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in p.parts)
# Each notebook gets a new process, forked from one that has already paid for the slow imports.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["nbdev.test", "numba", "pandas", "pyro", "torch._dynamo"])
LAYERS = [
    {
        "checks",
        "native",
        "linalg",
        "gram",
        "supports",
        "supplied",
        "module",
        "parameterized",
        "implicit",
        "plan",
        "turns",
        "streaming",
        "team",
    },
    {"kernels", "likelihoods"},
    {"solvers"},
    {"conditioning", "posterior"},
    {"models", "easyguide"},
    {
        "elbo",
        "objective",
        "stepping",
        "recording",
        "compiling",
        "sharding",
        "training",
        "lbfgs",
        "fitting",
    },
    {"people"},
    {"util", "__init__"},
]


def run(program, *arguments, cwd=ROOT):
    command = [Path(sys.executable).with_name(program), *arguments]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: str(path.relative_to(ROOT)))
def test_notebook_runs(path):
    with ProcessPoolExecutor(1, PROCESSES, torch.set_num_threads, (1,)) as fresh:
        passed, _ = fresh.submit(nbdev.test.test_nb, path).result()
    assert passed, "the captured stderr shows the cell that failed"


def modules(root):
    return {path.relative_to(root): path.read_text("utf-8") for path in root.glob("pyrogp/**/*.py")}


def test_package_is_the_export_of_the_notebooks(tmp_path):
    shutil.copytree(ROOT / "nbs/api", tmp_path / "nbs/api")
    for name in ("pyproject.toml", "settings.ini"):
        shutil.copy(ROOT / name, tmp_path)
    run("nbdev-export", cwd=tmp_path)
    assert modules(tmp_path) == modules(ROOT), "run `make export`"


def test_readme_is_the_export_of_its_notebook():
    for path, content in runpy.run_path(str(ROOT / "tools/readme.py"))["render"]().items():
        assert (ROOT / path).read_bytes() == content, "run `make export`"


def imported(path, source):
    """The top-level modules of the package that a file imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            base = path.parts[: -node.level] if node.level else ()
            module = [*base, *(node.module.split(".") if node.module else [])]
            names = [[*module, alias.name] for alias in node.names]
        else:
            names = [a.name.split(".") for a in node.names] if isinstance(node, ast.Import) else []
        yield from ([*name, "__init__"][1] for name in names if name[0] == "pyrogp")


def test_imports_point_one_way():
    depth = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for path, source in modules(ROOT).items():
        own = path.parts[1].removesuffix(".py")
        for other in imported(path, source):
            assert depth[other] <= depth[own], f"{path} imports {other}"
            assert {own, other} != {"models", "easyguide"}, f"{path} imports {other}"
            assert not (own in LAYERS[-3] and other in ("models", "easyguide")), path


def test_import_is_light_and_changes_no_setting():
    check = (
        "import sys, torch, pyro; state = torch.get_rng_state(); import pyrogp;"
        "assert not {'numba', 'matplotlib', 'sklearn'} & set(sys.modules);"
        "assert torch.get_default_dtype() == torch.float32;"
        "assert torch.equal(state, torch.get_rng_state())"
    )
    run("python", "-c", check)
