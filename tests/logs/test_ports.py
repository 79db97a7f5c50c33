"""Listings of RDMA ports, however they were pasted."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from logs.printed import ibstat, ibstatus, ibv_devinfo, pastes, port_lists, seeded, topo

from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.logs.topology import read_topology
from pytest_gpucomm.machine.topology import Port

tools = st.sampled_from([ibv_devinfo, ibstat, ibstatus])
UP, DOWN = Port("mlx5_0", 1, "InfiniBand", True), Port("mlx5_0", 1, "InfiniBand", False)


@given(port_lists(), tools, pastes | st.just(json.dumps))
@seeded
def test_ports_survive_any_paste(saved, ports, tool, paste):
    assert read_topology([saved(paste(tool(ports)))]).ports == ports


@given(port_lists(), st.sampled_from([ibv_devinfo, ibstat]))
@seeded
def test_a_listing_may_have_gone_through_grep(saved, ports, tool):
    lines = re.findall(r"(?im)^.*(?:hca_id|CA '|state|layer).*\n", tool(ports))
    assert read_topology([saved("".join(lines))]).ports == ports


@given(port_lists(), st.sampled_from([ibv_devinfo, ibstat]), st.data())
@seeded
def test_a_cut_inside_a_device_is_refused(saved, ports, tool, data):
    text, last = tool(ports), ports[-1]
    start = text.rindex(last.device) + len(last.device) + 1
    cut = data.draw(st.integers(start, text.rindex(last.link_layer) + len(last.link_layer) - 1))
    with pytest.raises(BadInput, match=r"line \d+: .*cut off"):
        read_topology([saved(text[:cut])])


def test_tools_that_agree_give_each_port_once(saved):
    machine = read_topology([saved(ibstat([UP]) + topo(2, {"0-1": "PIX"}, ["mlx5_0"]) + ibv_devinfo([UP]))])
    assert (machine.ports, machine.nics, machine.links) == ([UP], ["mlx5_0"], {"0-1": "PIX"})


def test_tools_that_disagree_are_refused(saved):
    with pytest.raises(BadInput, match=r"line 14: port mlx5_0:1 contradicts .*line 7"):
        read_topology([saved(ibstat([UP]) + ibstat([DOWN]))])
