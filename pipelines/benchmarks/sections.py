"""Each benchmark: a function that measures both sides and yields the rows of a table."""

import os
import subprocess
import sys
import time
from functools import partial as call
from itertools import product
from tempfile import TemporaryDirectory

import ours
import peers
from features import features
from inputs import FOLDER, REAL, SIMULATIONS, real, simulated
from measure import fastest, local_workers, measure, seconds, times
from parts import parts


def shape(name):
    return f"{SIMULATIONS[name].n_cells:,} × {SIMULATIONS[name].n_genes:,}"


def our_side(*calls):
    tiny = simulated("tiny")
    return measure(*calls, warm_up=[call(ours.fit, tiny), call(ours.fit, tiny, route="stream")])


def scanpy_side(*calls):
    tiny = simulated("tiny")
    return measure(
        *calls, warm_up=[call(peers.scanpy_lazy, tiny), call(peers.scanpy_loaded, tiny, scale=True)]
    )


def headline():
    for name in ("68k", "500k", "1.3M", "facs", "90k", "deep", "shallow", "fifty"):
        path, tiny = simulated(name), simulated("tiny")
        count = max(SIMULATIONS[name].n_programmes, 20)
        peer, fit = call(peers.scanpy_lazy, path, count), call(ours.fit, path)
        theirs = fastest(measure(*[peer] * 3, warm_up=[call(peers.scanpy_lazy, tiny)]))
        runs = our_side(*[fit, call(fit, **ours.SAME_GENES), call(ours.decode, path)] * 3)
        default, same, floor = (fastest(runs[number::3]) for number in range(3))
        yield {
            "Cells × genes": shape(name),
            "Values a cell": f"{default.n_values / SIMULATIONS[name].n_cells:,.0f}",
            "Programmes, found / planted": f"{default.n_comps} / {SIMULATIONS[name].n_programmes}",
            "scanpy (s)": seconds(theirs),
            "Defaults (s)": seconds(default),
            "Same genes (s)": seconds(same),
            "Speed-up, defaults": times(theirs, default),
            "Speed-up, same genes": times(theirs, same),
            "Speed-up, first run": times(theirs, runs[0]),
            "Over the floor": times(default, floor),
            "Peak, ours / scanpy (GB)": f"{runs[0].peak:.2f} / {theirs.peak:.2f}",
        }


def h5ad():
    others = {"scanpy": peers.scanpy_lazy, "CREST": peers.with_crest, "brisc": peers.with_brisc}
    for name, layout in product(("68k", "deep"), ("h5ad", "gzip")):
        path, tiny = simulated(name, layout), simulated("tiny", layout)
        count = max(SIMULATIONS[name].n_programmes, 20)
        theirs = {
            label: fastest(measure(*[call(peer, path, count)] * 3, warm_up=[call(peer, tiny)]))
            for label, peer in others.items()
        }
        runs = our_side(*[call(ours.fit, path), call(ours.decode, path)] * 3)
        found, best = fastest(runs[::2]), fastest([theirs["CREST"], theirs["brisc"]])
        yield {
            "Cells × genes": shape(name),
            "Values a cell": f"{found.n_values / SIMULATIONS[name].n_cells:,.0f}",
            "Compression": "gzip" if layout == "gzip" else "none",
            **{f"{label} (s)": seconds(record) for label, record in theirs.items()},
            "Ours (s)": seconds(found),
            "Speed-up, scanpy": times(theirs["scanpy"], found),
            "Speed-up, the faster of CREST and brisc": times(best, found),
            "Over the floor": times(found, fastest(runs[1::2])),
            "Peak, ours / its (GB)": f"{runs[0].peak:.2f} / {best.peak:.2f}",
        }


def memory():
    cases = [
        ("500k", "zarr", {}),
        ("500k", "zarr", {"memory_limit": "1GB"}),
        ("500k", "converted", {"memory_limit": "3GB"}),
        ("5M", "converted", {"memory_limit": "3GB"}),
        ("atac", "converted", {"memory_limit": "4GB", "n_top_genes": None, **ours.GIVEN}),
    ]
    first = {}
    for name, layout, options in cases:
        (found,) = our_side(call(ours.fit, simulated(name, layout), **options))
        assert (found.support == first.setdefault(name, found.support)).all()
        yield {
            "Cells × features": shape(name),
            "Store": layout,
            "Limit": options.get("memory_limit", "default"),
            "Seconds": seconds(found),
            "Passes": found.n_passes,
            "Peak (GB)": f"{found.peak:.2f}",
        }


def in_memory():
    paths = {name: real(name) for name in REAL} | {shape("68k"): simulated("68k", "h5ad")}
    solvers = ["covariance_eigh", "arpack", "randomized"]
    peer = call(peers.scanpy_loaded, held="memory", scale=True)
    theirs = iter(scanpy_side(*(call(peer, p, solver=s) for p in paths.values() for s in solvers)))
    twice = our_side(*[call(ours.fit, path, "memory") for path in paths.values()] * 2)
    for name, found in zip(paths, twice[len(paths) :], strict=True):
        solver, best = min(zip(solvers, theirs, strict=False), key=lambda pair: pair[1].seconds)
        yield {
            "Data": name,
            "scanpy (s)": seconds(best),
            "Its fastest solver": solver,
            "Ours (s)": seconds(found),
            "Speed-up": times(best, found),
        }


def containers():
    cases = {
        "Zarr, CSR": ("200k", "zarr", None),
        "h5ad, CSR": ("200k", "h5ad", None),
        "h5ad, CSR, gzip": ("200k", "gzip", None),
        "h5ad, CSC": ("200k", "csc", None),
        "h5ad, dense": ("200k-narrow", "dense", None),
        "10x h5": ("200k", "10x", None),
        "In memory, CSR": ("200k", "h5ad", "memory"),
        "In memory, CSC": ("200k", "csc", "memory"),
        "In memory, dense": ("200k-narrow", "dense", "memory"),
        "Dask array, CSR": ("200k", "h5ad", "dask"),
    }
    ways, our_calls = {}, []
    for label, (name, layout, held) in cases.items():
        path = simulated(name, layout)
        ways[label, "Dask" if held == "dask" else "in memory"] = call(
            peers.scanpy_loaded, path, held
        )
        if not held and layout not in {"csc", "10x"}:
            ways[label, "Dask"] = call(peers.scanpy_lazy, path)
        fit = call(ours.fit, held=held, memory_limit=None if held else "1GB")
        our_calls += [call(fit, simulated("tiny", layout)), call(fit, path)]
    our_runs = our_side(*our_calls)[1::2]
    theirs = dict(zip(ways, scanpy_side(*ways.values()), strict=True))
    for label, found in zip(cases, our_runs, strict=True):
        best = min((way for way in theirs if way[0] == label), key=lambda way: theirs[way].seconds)
        yield {
            "Container": label,
            "scanpy (s)": seconds(theirs[best]),
            "Its fastest way": best[1],
            "Ours (s)": seconds(found),
            "Speed-up": times(theirs[best], found),
            "Our peak (GB)": f"{found.peak:.2f}",
        }


def wide():
    for name, path in {
        shape("68k"): simulated("68k"),
        **{name: real(name) for name in REAL},
    }.items():
        fit = call(ours.fit, path, n_top_genes=None, **ours.GIVEN)
        loops = [call(ours.ascent, path, n_comps=10, gamma=0.1, screening=s) for s in (False, True)]
        repeats = 1 if "×" in name else 3  # Short loops need a best of three.
        warm = [call(ours.fit, real(REAL[-1]), n_top_genes=None)]
        auto, stream, *timings = measure(
            fit, call(fit, route="stream", screening=False), *loops * repeats, warm_up=warm
        )
        plain, screened = (fastest(timings[side::2]) for side in (0, 1))
        yield {
            "Data": name,
            "`auto` (s)": seconds(auto),
            "Its passes": auto.n_passes,
            "`stream` (s)": seconds(stream),
            "`auto` speed-up": times(stream, auto),
            "Objective, `auto` / `stream`": f"{auto.objective / stream.objective:.4f}",
            "Unscreened loop (s)": seconds(plain),
            "Screening speed-up": f"{plain.seconds / screened.seconds:.2f}×",
        }


def estimators():
    def row(task, peer, theirs, best, found):
        return {
            "Task": task,
            "Peer": peer,
            "Peer (s)": seconds(theirs),
            "Ours (s)": seconds(found),
            "Speed-up": times(theirs, found),
            "Quality, ours / peer": f"{found.quality / best:.4f}",
        }

    theirs, found = measure(call(peers.against_sparse_pca, real("pbmc3k")))
    yield row(
        f"pbmc3k, {found.n_nonzero:,} non-zeros", "`SparsePCA`", theirs, theirs.quality, found
    )
    both = ["safeguarded", "polar"]
    cases = [("pbmc3k", real("pbmc3k"), gamma, both) for gamma in (0.05, 0.1)]
    for name, path, gamma, solvers in [*cases, ("68,551 cells", simulated("68k"), 0.1, both[:1])]:
        *theirs, found = measure(call(peers.against_facet_core, path, gamma, solvers))
        yield row(
            f"{name}, γ = {gamma}", "`facet-core`", theirs[0], max(r.quality for r in theirs), found
        )


def small_jobs():
    def row(task, peer, theirs, found):
        return {
            "Task": task,
            "Ours (s)": f"{found:.3g}",
            "Peer": peer,
            "Peer (s)": f"{theirs:.3g}",
            "Speed-up": f"{theirs / found:.1f}×",
        }

    def process(*arguments):
        """The first run also writes bytecode, as installing with pip would have."""
        settings = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(FOLDER / "bytecode")}
        started, command = time.perf_counter(), [sys.executable, *arguments]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | settings)
        return time.perf_counter() - started

    def best_of_five(*arguments):
        return min(process(*arguments) for _ in range(5))

    importing, program = (
        ("`import scanpy`", best_of_five("-c", "import scanpy")),
        ("-m", "facet_dask"),
    )
    yield row("`facet-dask --help`", *importing, best_of_five(*program, "--help"))
    with TemporaryDirectory(dir=FOLDER) as folder:
        run = best_of_five(*program, "run", real("pbmc3k"), "-o", f"{folder}/out.h5ad")
        yield row("`facet-dask run`, pbmc3k", *importing, run)
        path = simulated("500k")
        theirs = fastest(scanpy_side(*[call(peers.scanpy_lazy, path)] * 3)).seconds
        run = best_of_five(*program, "run", path, "-o", f"{folder}/out.h5ad", "--report")
        yield row("`facet-dask run --report`, 500,000 cells", "scanpy's PCA alone", theirs, run)
        singly, together = (r.seconds for r in our_side(call(ours.batch, real("pbmc3k"), 40)))
        loop = "`run` in a loop", singly
        yield row("`batch`, 40 × pbmc3k, two running workers", *loop, together)
        files = ours.copies(real("pbmc3k"), 40, folder)
        run = process(*program, "batch", *files, "-o", f"{folder}/results")
        yield row("`facet-dask batch`, 40 × pbmc3k", *loop, run)
    kang, counts = real("kang_ifnb_2800"), [5, 10, 15, 20]
    (found,), (theirs,) = (
        our_side(call(ours.choose_and_trust, kang, counts)),
        measure(call(peers.cnmf_scan, kang, counts)),
    )
    yield row(
        "`tune`, `facet`, `stability`; Kang", "cNMF, 20 restarts", theirs.seconds, found.seconds
    )


def _on_workers(count, path, tiny):
    with local_workers(count) as client:
        for _ in range(2):  # The first round imports and compiles on the workers.
            ours.fit(tiny)
            ours.pass_overhead(tiny, client)
        ours.fit(path)
        if count > 1:
            peers.scanpy_lazy(simulated("68k"))
            peers.scanpy_lazy(path)


def cluster():
    one, two = (
        measure(call(_on_workers, n, simulated("500k"), simulated("tiny")))[3:] for n in (1, 2)
    )
    for label, record in (
        ("facet-dask, 1 worker", one[1]),
        ("scanpy, 2 workers", two[-1]),
        ("facet-dask, 2 workers", two[1]),
    ):
        yield {
            "Run": label,
            "Seconds": seconds(record),
            "Over facet-dask on 2": times(record, two[1]),
        }
    yield {
        "Run": "One pass over next to nothing, 2 workers",
        "Seconds": f"{two[0].per_pass:.2g}",
        "Over facet-dask on 2": "",
    }


SECTIONS = {
    section.__name__: section
    for section in (
        headline,
        h5ad,
        parts,
        memory,
        in_memory,
        containers,
        wide,
        estimators,
        features,
        small_jobs,
        cluster,
    )
}
