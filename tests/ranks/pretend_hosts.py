"""Hosts that are network namespaces with names of their own, on a bridge to a login node that runs pytest."""

# The sleeps keep the namespaces alive. The rails use Reno, because BBR leaves a link partly idle to probe it.
_NETWORK = """
set -e
echo login > /proc/sys/kernel/hostname
ip link set lo up
ip link add name eth0 type bridge
ip address add 10.9.0.254/24 dev eth0
ip link set eth0 up
trap 'kill $(cat pid-of-*)' EXIT
for n in $(seq $1); do
    unshare -nu sh -c "echo h$n > /proc/sys/kernel/hostname; touch up-$n; exec sleep 900" &
    echo $! > pid-of-10.9.0.$n
    while [ ! -e up-$n ]; do sleep 0.01; done
    rm up-$n
    ip link add name to-h$n type veth peer name eth0 netns $!
    ip link set to-h$n master eth0 up
    nsenter -t $! -n sh -c "ip address add 10.9.0.$n/24 dev eth0; ip link set eth0 up; ip link set lo up"
    for rail in $(seq 0 $(($2 - 1))); do
        [ $n -gt 1 ] || { ip link add name rail$rail type bridge; ip link set rail$rail up; }
        ip link add name rail$rail-h$n type veth peer name rail$rail netns $!
        ip link set rail$rail-h$n master rail$rail up
        nsenter -t $! -n sh -c "ip address add 10.10.$rail.$n/24 dev rail$rail; ip link set rail$rail up"
        nsenter -t $! -n sh -c "echo reno > /proc/sys/net/ipv4/tcp_congestion_control"
    done
done
eval "$3"
shift 3
"$@"
"""
_RSH = """#!/bin/sh
host=$1
shift
{setup}
exec nsenter -t $(cat pid-of-$host) -n -u sh -c "$*"
"""
# UCX finds interfaces in /sys, which shows those of the network namespace in which it was mounted.
# MPI connects every two ranks, so it uses libfabric on the network that all hosts share.
_ON_RAIL = """export UCX_NET_DEVICES=rail$MPI_LOCALRANKID
export MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE=eth0
exec unshare -m sh -c 'mount -t sysfs sysfs /sys && exec "$@"' - "$@"
"""


def run_on_hosts(project, hosts, arguments, setup="", rails=0, switches="", wrapper="", **env):
    """Run pytest on the login node, with MPICH's mpiexec as the launcher for hosts h1 and up.

    `setup` is a line of shell that runs on each host first. With `rails`, the hosts also share that many bridges that
    do not route to each other, and UCX takes the rail of its local rank. `switches` is a line of shell that runs once
    on the login node, where `rail0-h1` is the switch's end of a host's cable. `wrapper` is a line of shell that each
    of the launcher's processes runs first.
    """
    (project.path / "rsh").write_text(_RSH.format(setup=setup))
    (project.path / "rsh").chmod(0o755)
    addresses = ",".join(f"10.9.0.{n}" for n in range(1, hosts + 1))
    launcher = f"mpiexec -launcher rsh -launcher-exec ./rsh -iface eth0 -hosts {addresses} -n {{n}}"
    if rails or wrapper:
        (project.path / "wrapper").write_text("\n".join(["#!/bin/sh", wrapper, _ON_RAIL if rails else 'exec "$@"']))
        (project.path / "wrapper").chmod(0o755)
        launcher += " ./wrapper"
    return project.run(
        f"--gpucomm-launcher='{launcher}' --gpucomm-report=report.json {arguments}",
        env={"UCX_NET_DEVICES": "eth0", "UCX_TLS": "tcp,self", **env},  # The hosts share memory, which UCX would use.
        prefix=["unshare", "-rnu", "sh", "-c", _NETWORK, "-", str(hosts), str(rails), switches],
    )


def limit(cable, rate):
    """Return the line of shell that limits what a switch sends into a cable, in bytes a second."""
    return f"tc qdisc replace dev {cable} root tbf rate {rate:.0f}bps burst 64k latency 1s"
