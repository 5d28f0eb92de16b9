"""Every feature through every interface that has it, beside the nearest job in another library."""

from contextlib import nullcontext
from functools import partial as call
from tempfile import TemporaryDirectory

import ours
import peers
from inputs import FOLDER, real, simulated
from measure import fastest, local_workers, measure, seconds, timed, times

import facet_dask as fd

GRAM, WORKING_SET, STREAM = "Fit, `gram`", "Fit, `working_set`", "Fit, `stream`"
N_FILES = 3
scratch_folder = call(TemporaryDirectory, dir=FOLDER)


def run(jobs):
    for name, job in jobs.items():
        with timed() as record:
            record.name = name
            job()


def through_anndata(path, *, in_memory=False, client=None):
    held = fd.read(path).to_memory() if in_memory else None
    read = (lambda: held) if in_memory else call(fd.read, path)
    fd.tl.facet(fitted := read().copy())
    with scratch_folder() as folder:
        jobs = {} if client else {"Convert": lambda: fd.convert(read(), f"{folder}/copy.zarr")}
        jobs |= {
            GRAM: lambda: fd.tl.facet(read()),
            WORKING_SET: lambda: fd.tl.facet(read(), n_top_genes=None, route="working_set"),
            STREAM: lambda: fd.tl.facet(read(), n_top_genes=None, route="stream"),
            "ASPCA": lambda: fd.tl.aspca(read()),
            "Project": lambda: fd.tl.project(read(), fitted),
            "Tune": lambda: fd.tl.tune(read()),
            "Stability": lambda: fd.tl.stability(fitted),
        }
        if client:
            files, address = ours.copies(path, N_FILES, folder), client.scheduler.address
            options = "-o", f"{folder}/results", "--scheduler", address
            jobs["Batch"] = call(ours.command, "batch", *files, *options)
        else:
            jobs["Report"] = lambda: fd.write_report(fitted, f"{folder}/report.html")
        run(jobs)


def through_commands(path):
    with scratch_folder() as folder:
        result = f"{folder}/result.h5ad"
        fit = "run", path, "-o", result
        every_gene = *fit, "--n-top-genes", "all", "--route"
        commands = {
            WORKING_SET: (*every_gene, "working_set"),
            STREAM: (*every_gene, "stream"),
            GRAM: fit,
            "Project": ("project", result, path, "-o", f"{folder}/projected.h5ad"),
            "Tune": ("tune", path),
            "Stability": (*fit, "--stability"),
            "Batch": ("batch", *ours.copies(path, N_FILES, folder), "-o", f"{folder}/results"),
            "Convert": ("convert", path, "-o", f"{folder}/converted.zarr"),
            "Report": ("report", result, "-o", f"{folder}/report.html"),
        }
        run({name: call(ours.command, *arguments) for name, arguments in commands.items()})


def through_estimators(path):
    logged, chosen = peers.logged_matrices(path)
    estimator = fd.Facet(20)
    run(
        {
            GRAM: lambda: estimator.fit(chosen),
            WORKING_SET: lambda: fd.Facet(20, route="working_set").fit(logged),
            STREAM: lambda: fd.Facet(20, route="stream").fit(logged),
            "ASPCA": lambda: fd.ASPCA(20).fit(chosen),
            "Project": lambda: estimator.transform(chosen),
        }
    )


def with_scanpy(path, *, in_memory=False, client=None):
    # scanpy changes its input, so each job gets a copy, made beforehand.
    held = [peers.load(path) for _ in range(7 * in_memory)]
    load = held.pop if in_memory else call(peers.load, path)
    lazy = load if in_memory else call(peers.open_lazily, path)
    peers.principal_components(fitted := lazy())
    with scratch_folder() as folder:
        jobs = {
            "PCA": lambda: peers.principal_components(lazy()),
            "Scores": lambda: peers.project(lazy(), fitted),
        }
        if not in_memory:
            files = ours.copies(path, N_FILES, folder)
            jobs[f"PCA of {N_FILES} files"] = lambda: [peers.fit_and_save(file) for file in files]
        if not client:  # These have no faster way on Dask.
            jobs |= {
                "PCA of all genes": lambda: peers.all_genes(load()),
                "PCA of 4 halves": lambda: peers.on_halves(load(), 4),
                "PCA of 20 halves": lambda: peers.on_halves(load(), 20),
                "`write_zarr`": lambda: load().write_zarr(f"{folder}/converted.zarr"),
                "PCA plots": lambda: peers.plots(fitted, folder),
            }
        run(jobs)


def with_scikit_learn(path):
    from sklearn.decomposition import PCA

    logged, chosen = peers.logged_matrices(path)
    estimator = PCA(20, svd_solver="covariance_eigh")
    run(
        {
            "PCA": lambda: estimator.fit(chosen),
            "PCA of all genes": lambda: PCA(20, svd_solver="arpack").fit(logged),
            "Scores": lambda: estimator.transform(chosen),
        }
    )


PEER_OF = {
    GRAM: "PCA",
    WORKING_SET: "PCA of all genes",
    STREAM: "PCA of all genes",
    "ASPCA": "PCA",
    "Project": "Scores",
    "Tune": "PCA of 4 halves",
    "Stability": "PCA of 20 halves",
    "Convert": "`write_zarr`",
    "Batch": f"PCA of {N_FILES} files",
    "Report": "PCA plots",
}


def _warm_then_timed(side, paths, n_workers):
    with local_workers(n_workers) if n_workers else nullcontext() as client:
        for path in paths:
            side(path, client=client) if client else side(path)


def timings(side, paths, n_workers=0):
    """For each path, the records by job. A first round on a tiny input warms the process up."""
    found = measure(call(_warm_then_timed, side, [simulated("tiny"), *paths], n_workers))
    count = len(found) // (len(paths) + 1)
    rounds = [found[start : start + count] for start in range(count, len(found), count)]
    return [{record.name: record for record in records} for records in rounds]


def features():
    paths = real("kang_ifnb_2800"), simulated("90k")
    floor = fastest(measure(*[call(ours.decode, paths[1])] * 3))
    from_disk = timings(with_scanpy, paths)
    on_workers = [a | b for a, b in zip(from_disk, timings(with_scanpy, paths, 2), strict=True)]
    interfaces = {
        "AnnData in memory": (
            timings(call(through_anndata, in_memory=True), paths),
            timings(call(with_scanpy, in_memory=True), paths),
        ),
        "AnnData, lazy": (timings(through_anndata, paths), from_disk),
        "Estimator": (timings(through_estimators, paths), timings(with_scikit_learn, paths)),
        "Command line": (timings(through_commands, paths), from_disk),
        "`distributed`": (timings(through_anndata, paths, 2), on_workers),
    }
    for feature, job in PEER_OF.items():
        for interface, ((small, large), (their_small, their_large)) in interfaces.items():
            if feature in small:
                yield {
                    "Feature": feature,
                    "Interface": interface,
                    "Peer's job": job,
                    "Small (s)": seconds(small[feature]),
                    "Speed-up, small": times(their_small[job], small[feature]),
                    "Large (s)": seconds(large[feature]),
                    "Speed-up, large": times(their_large[job], large[feature]),
                    "Over the floor": times(large[feature], floor),
                }
