"""A cluster of two nodes on this machine, with real Slurm and ssh daemons.

Each node is a set of Linux namespaces. It has its own name, processes, /run and /dev/shm, and a
network that reaches only the other node. Its keys and configuration are in a temporary folder,
which is mounted over the machine's own. The daemons end with the node's first process.
"""

import contextlib
import os
import subprocess
import time

import psutil

NODES = {"node1": "192.0.2.1", "node2": "192.0.2.2"}
#: Slurm is told that each node has this many, whatever the machine has.
GPUS = 8
#: The seconds between SIGTERM and SIGKILL. A job that saves in time ends long before.
GRACE = 120

_FILES = {
    "hosts": "127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in NODES.items()),
    "ssh/ssh_config": """
        BatchMode yes
        IdentitiesOnly yes
        IdentityFile /etc/ssh/key
        UserKnownHostsFile /etc/ssh/known_hosts
        SendEnv TEST_JOB_MARK
    """,
    "ssh/sshd_config": """
        HostKey /etc/ssh/key
        AuthorizedKeysFile /etc/ssh/key.pub
        PasswordAuthentication no
        AcceptEnv TEST_JOB_MARK
    """,
    "slurm/slurm.conf": f"""
        ClusterName=test
        SlurmctldHost=node1
        StateSaveLocation=/run/slurmctld
        SlurmdSpoolDir=/run/slurmd
        TmpFS=/dev/shm
        SlurmdParameters=config_overrides
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SchedulerParameters=sched_interval=1,batch_sched_delay=0
        PreemptType=preempt/partition_prio
        PreemptMode=REQUEUE
        AuthInfo=cred_expire=15
        KillWait={GRACE}
        GresTypes=gpu
        NodeName=node[1-2] CPUs={GPUS} Gres=gpu:{GPUS}
        PartitionName=normal Nodes=ALL PriorityTier=1 Default=YES
        PartitionName=warned Nodes=ALL PriorityTier=1 GraceTime={GRACE}
        PartitionName=urgent Nodes=ALL PriorityTier=2
    """,
    "slurm/gres.conf": f"Name=gpu File=/run/gpu[0-{GPUS - 1}]",
}
# The first process of a node. It runs in the cluster's folder, with the node's name as $0.
_BOOT = f"""
    set -e
    hostname $0
    for name in hosts ssh slurm; do mount --bind $name /etc/$name; done
    for name in /run /dev/shm; do mount -t tmpfs none $name; done
    mkdir /run/sshd /run/munge /run/slurmctld /run/slurmd
    for gpu in /run/gpu{{0..{GPUS - 1}}}; do cp -a /dev/null $gpu; done
    echo booted
    read address
    ip address add $address/24 dev eth0
    for device in lo eth0; do ip link set $device up; done
    /usr/sbin/sshd -E $PWD/$0-sshd.log
    /usr/sbin/munged --force --key-file munge.key --log-file /run/munge/log --seed-file /run/seed
    if [ $0 = node1 ]; then /usr/sbin/slurmctld -L $PWD/slurmctld.log; fi
    /usr/sbin/slurmd -L $PWD/$0-slurmd.log
    read _
"""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"nothing happened within {seconds} s"
        time.sleep(0.5)


class Cluster(contextlib.ExitStack):
    """The nodes, from `start` to the end of the `with` block."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._pids = {}

    def start(self):
        self._configure()
        nodes = {name: self._boot(name) for name in NODES}
        first, second = map(str, self._pids.values())
        cable = ["eth0", "netns", first, "type", "veth", "peer", "eth0", "netns", second]
        subprocess.run(["ip", "link", "add", *cable], check=True)
        for name, node in nodes.items():
            print(NODES[name], file=node.stdin, flush=True)
        wait_until(self.is_idle)

    def login(self, folder):
        """The words that run a command in `folder` on the first node."""
        return ["nsenter", "--all", f"--target={self._pids['node1']}", "env", f"--chdir={folder}"]

    def ask(self, *words):
        """What a command prints on the first node."""
        command = [*self.login("/"), *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()

    def is_idle(self):
        return self.ask("sinfo", "--noheader", "--format=%T %D") == f"idle {len(NODES)}"

    def _configure(self):
        for name, text in _FILES.items():
            path = self._folder / name
            path.parent.mkdir(exist_ok=True)
            path.write_text("".join(f"{line.strip()}\n" for line in text.splitlines()))
        ssh = self._folder / "ssh"
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", ssh / "key"], check=True
        )
        (ssh / "known_hosts").write_text(f"* {(ssh / 'key.pub').read_text()}")
        (self._folder / "munge.key").touch(0o600)
        (self._folder / "munge.key").write_bytes(os.urandom(128))

    def _boot(self, name):
        namespaces = ["--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
        node = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-c", _BOOT, name],
            cwd=self._folder,
            env={"PATH": os.environ["PATH"]},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.enter_context(node)  # closing its input ends it
        assert node.stdout.readline() == "booted\n"
        self._pids[name] = psutil.Process(node.pid).children()[0].pid
        return node
