"""Fit on three workers on separate test hosts, and then again while they are cut off one by one.

    sudo python pipelines/hosts/run.py

It follows the recipe for several hosts in cluster/README.md, and reads from an object store on a
further host. It prints what each pass moved and cost, and fails unless every result is the local
one to the bit. It needs Linux, root, the `test` extra, and Debian's iproute2, iputils-ping,
nftables, vde-switch and vde-wirefilter.
"""

import argparse
import json
import os
import signal
import socket
import statistics
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import fsspec
import numpy as np
from distributed import Client
from network import DRIVER, Network, isolate, wait_until

import facet_dask as fd
from facet_dask._engine.engine import Engine

STORE, WORKERS = "store", ["worker1", "worker2", "worker3"]
STORE_PORT = 9000
DASK = [sys.executable, "-m", "dask"]


def start_store(network):
    """The options with which fsspec reaches a new S3 server that has one bucket."""
    address = network.addresses[STORE]
    network.start(STORE, sys.executable, "-m", "moto.server", "-H", address, "-p", STORE_PORT)

    def is_listening():
        with socket.socket() as probe:
            probe.settimeout(1)
            return probe.connect_ex((address, STORE_PORT)) == 0

    wait_until(is_listening)
    options = {"key": "test", "secret": "test", "endpoint_url": f"http://{address}:{STORE_PORT}"}
    fsspec.filesystem("s3", **options).mkdir("bucket")
    return options


def start_cluster(network, kernel_caches):
    """The scheduler's file. Each worker has its own scratch space and kernel cache."""
    file = network.folder / "scheduler.json"
    shared = ["--interface", "eth0", "--scheduler-file", file, "--dashboard-address", "127.0.0.1:0"]
    network.start(DRIVER, *DASK, "scheduler", *shared)
    for name in WORKERS:
        (scratch := network.folder / name).mkdir()
        sizes = ["--memory-limit", "4GB", "--nthreads", 1, "--name", name]
        folders = {"TMPDIR": scratch, "NUMBA_CACHE_DIR": kernel_caches / name}
        network.start(name, *DASK, "worker", *shared, *sizes, **folders)
    wait_until(file.exists)
    return file


def traffic(network):
    """The bytes so far, by the kinds of host that sent and received them."""
    total = Counter()
    for host in network.addresses:
        for sender, size in network.received(host).items():
            total[sender.rstrip("123"), host.rstrip("123")] += size
    return total


@contextmanager
def recorded_passes(network, before=lambda name: None):
    """The name, seconds and traffic of each pass."""
    passes, compute = [], Engine._compute

    def recording(engine, sweep):
        earlier = traffic(network)
        before(sweep.name)
        started = time.perf_counter()
        partial = compute(engine, sweep)
        passes.append((sweep.name, time.perf_counter() - started, traffic(network) - earlier))
        return partial

    with patch.object(Engine, "_compute", recording):
        yield passes


def print_passes(title, passes):
    routes = [(STORE, "worker"), ("worker", "worker"), (DRIVER, "worker"), ("worker", DRIVER)]
    print(f"\n{title}\n\n| Pass | Seconds |", *(f"MB, {a} to {b} |" for a, b in routes))
    print("| --- " * (2 + len(routes)) + "|")
    for name, seconds, moved in passes:
        print(f"| {name} | {seconds:.2f} |", *(f"{moved[route] / 1e6:.2f} |" for route in routes))


def check_same(ours, local):
    for slot in ("obsm", "varm"):
        for key, values in getattr(local, slot).items():
            np.testing.assert_array_equal(getattr(ours, slot)[key], values, strict=True)
    print("The result is the local one, to the bit.")


def cut_off_in_mid_pass(network, client, worker):
    """Cut the worker off as soon as it is running a task of the pass that is about to begin."""

    def is_busy():
        def has_task(dask_scheduler):
            return any(w.name == worker and w.processing for w in dask_scheduler.workers.values())

        return client.run_on_scheduler(has_task)

    def cut():
        wait_until(is_busy)
        time.sleep(0.1)  # For the task to arrive and start.
        network.cut_off(worker)

    threading.Thread(target=cut, daemon=True).start()


def experiment(network, n_cells, kernel_caches):
    options, file = start_store(network), start_cluster(network, kernel_caches)
    print(f"Round trip: {network.round_trip_ms(WORKERS[0]):.0f} ms.")
    for name, size in {"counts.zarr": n_cells, "small.zarr": 4_000}.items():
        fd.Simulation(size, depth=1_370, seed=1).write(path := network.folder / name)
        fsspec.filesystem("s3", **options).put(str(path), f"bucket/{name}", recursive=True)
    fd.tl.facet(local := fd.read(path := network.folder / "counts.zarr"))
    size = sum(part.stat().st_size for part in path.glob("X/**/*") if part.is_file())
    print(f"The matrix of {n_cells:,} cells takes {size / 1e6:.1f} MB.")

    with Client(scheduler_file=file, set_as_default=False) as client:
        client.wait_for_workers(len(WORKERS), timeout=300)
        output = network.folder / "result.h5ad"
        command = [sys.executable, "-m", "facet_dask", "run", "s3://bucket/counts.zarr"]
        command += ["-o", output, "--scheduler", file]
        if network.start(DRIVER, *command, FACET_DASK_STORAGE_OPTIONS=json.dumps(options)).wait():
            raise RuntimeError("The command failed.")
        print("\nThe command of the recipe:")
        check_same(fd.read(output), local)

        def fit(name, before=lambda _: None, **settings):
            adata = fd.read(f"s3://bucket/{name}", storage_options=options)
            with recorded_passes(network, before) as passes:
                fd.tl.facet(adata, client=client, **settings)
            return adata, passes

        adata, passes = fit("counts.zarr")
        print_passes("Three workers:", passes)
        check_same(adata, local)

        _, passes = fit("small.zarr", n_comps=4, route="stream")
        seconds = statistics.median(seconds for _, seconds, _ in passes)
        print(f"\nA pass with next to no work: {seconds:.2f} s, the median of {len(passes)}.")

        # The first loses what it was reading, and the second the blocks that it had kept.
        victims = {"statistics": WORKERS[0], "gram": WORKERS[1]}
        adata, passes = fit(
            "counts.zarr",
            lambda name: (
                name in victims and cut_off_in_mid_pass(network, client, victims.pop(name))
            ),
        )
        print_passes("A worker is cut off in each of the first two passes:", passes)
        if len(client.nthreads()) != 1:
            raise RuntimeError("The scheduler never missed the workers that were cut off.")
        check_same(adata, local)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cells", type=int, default=100_000)
    parser.add_argument("--delay", type=float, default=20, help="One way, in milliseconds.")
    parser.add_argument("--kernel-caches", type=Path, help="Keep the workers' kernels here.")
    arguments = parser.parse_args()
    folder = isolate()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Process 1 would ignore it.
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    sys.stdout.reconfigure(line_buffering=True)
    try:
        network = Network([STORE, *WORKERS], arguments.delay, folder)
        experiment(network, arguments.cells, (arguments.kernel_caches or folder).resolve())
    except Exception:
        for log in sorted(folder.glob("*.log")):
            print(f"\n{log.name}:", *log.read_text().splitlines()[-25:], sep="\n", file=sys.stderr)
        raise


if __name__ == "__main__":
    main()
