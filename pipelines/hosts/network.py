"""Test hosts on one machine: network namespaces on one switch, with delay on every link.

Nothing here has a route to the outside. All of it lives in namespaces that end with this process.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

DRIVER = "driver"


def isolate():
    """Start this script again with its own network, mounts and processes, and give it a folder."""
    if os.getpid() != 1:
        namespaces = ["--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
        os.execvp("unshare", ["unshare", *namespaces, sys.executable, *sys.argv])
    subprocess.run(["mount", "-t", "tmpfs", "hosts", "/run"], check=True)  # `ip netns` writes here.
    (folder := Path("/run/hosts")).mkdir()
    return folder


class Network:
    """This process is the host `DRIVER`. Each of `others` gets a namespace."""

    def __init__(self, others, delay_ms, folder):
        self.folder, self._processes = Path(folder), []
        self.addresses = {name: f"10.77.0.{n}" for n, name in enumerate([DRIVER, *others], 1)}
        self.shell(DRIVER, "ip netns add switch")
        self.shell("switch", "ip link add lan up type bridge")
        for number, name in enumerate(self.addresses):
            self._connect(name, number, delay_ms / 2)  # A packet crosses two links.

    def _connect(self, name, n, delay_ms):
        if name != DRIVER:
            self.shell(DRIVER, f"ip netns add {name}")
        self.shell(
            name,
            f"ip link add eth0 type veth peer name link{n} netns switch",
            f"ip address add {self.addresses[name]}/24 dev eth0",
            "ip link set eth0 up; ip link set lo up",
            "nft add table ip net",
            "nft 'add chain ip net in { type filter hook input priority 0; }'",
            "nft 'add chain ip net out { type filter hook output priority 0; }'",
            *(
                f"nft add counter ip net {other}; "
                f"nft add rule ip net in iif eth0 ip saddr {address} counter name {other}"
                for other, address in self.addresses.items()
            ),
        )
        self.shell(
            "switch",
            f"ip link add edge{n} up type bridge",
            f"ip tuntap add near{n} mode tap; ip tuntap add far{n} mode tap",
            f"ip link set link{n} master edge{n} up",
            f"ip link set near{n} master edge{n} up txqueuelen 10000",
            f"ip link set far{n} master lan up txqueuelen 10000",
        )
        hub = self.folder / f"hub{n}"
        self.start("switch", "vde_switch", "--hub", "--nostdin", "--tap", f"near{n}", "--sock", hub)
        wait_until((hub / "ctl").exists)
        self.start("switch", "wirefilter", "-v", f"{hub}:tap://far{n}", "-d", delay_ms)

    def _on(self, host):
        return [] if host == DRIVER else ["ip", "netns", "exec", host]

    def shell(self, host, *commands):
        command = [*self._on(host), "sh", "-ec", "\n".join(commands)]
        return subprocess.check_output(command, text=True)

    def start(self, host, *command, **variables):
        """A process on the host. Its input stays open, and its output goes to the host's log."""
        with (self.folder / f"{host}.log").open("a") as log:
            process = subprocess.Popen(
                [*self._on(host), *map(str, command)],
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)
        return process

    def round_trip_ms(self, host):
        said = self.shell(DRIVER, f"ping -c 10 -i 0.2 {self.addresses[host]}")
        return sorted(map(float, re.findall(r"time=([\d.]+)", said)))[4]

    def received(self, host):
        """The bytes that the host has received from each other one, with their headers."""
        entries = json.loads(self.shell(host, "nft -j list counters"))["nftables"]
        return {e["counter"]["name"]: e["counter"]["bytes"] for e in entries if "counter" in e}

    def cut_off(self, host):
        """Drop its packets in silence, as a failed switch does."""
        self.shell(host, "nft insert rule ip net in iif eth0 drop")
        self.shell(host, "nft insert rule ip net out oif eth0 drop")


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up after {seconds} s.")
        time.sleep(0.02)
