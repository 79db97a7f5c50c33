"""Cleaning, reading in blocks, and the `topo` command."""

import json
import subprocess
import sys
import tracemalloc
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from logs.printed import ibstat, ibv_devinfo, p2p, seeded, topo

from pytest_gpucomm.cli import main
from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.logs import plain, text
from pytest_gpucomm.logs.topology import read_topology
from pytest_gpucomm.machine.topology import Port

PORTS = [Port("mlx5_0", 1, "InfiniBand", True), Port("mlx5_0", 2, "Ethernet", False)]
MACHINE = topo(2, {"0-1": "NV4"}, ["mlx5_0"]) + ibv_devinfo(PORTS)


@given(st.lists(st.text() | st.sampled_from(["\x1b", "[", "]0;", "2J", "\x07", "\x9b", "\r", "\u202e"])).map("".join))
@seeded
def test_no_control_character_is_left(hostile):
    left = {character for character in plain(hostile) if unicodedata.category(character) == "Cc"}
    assert left <= {"\n", "\t"}
    assert "\u202e" not in plain(hostile)


def test_the_text_between_escapes_is_kept():
    assert plain("\x1b]0;title\x07a\x1b[2J\x1b[31m\xe9\x1b[0m\tb\ud800") == "a\xe9\tb"


@pytest.mark.parametrize("block", [70, 101, 256, 1000])
def test_the_result_does_not_depend_on_where_blocks_end(saved, monkeypatch, block):
    whole = read_topology([saved(MACHINE)])
    monkeypatch.setattr(text, "BLOCK", block)
    assert read_topology([saved(MACHINE * 9)]) == whole
    with pytest.raises(BadInput, match=f"line {MACHINE.count(chr(10)) * 9 + 1}: this table contradicts"):
        read_topology([saved(MACHINE * 9 + topo(2, {"0-1": "NV2"}, ["mlx5_0"]))])
    with pytest.raises(BadInput, match="port mlx5_0:1 contradicts"):
        read_topology([saved(MACHINE * 9 + MACHINE.replace("ACTIVE", "DOWN"))])


@pytest.mark.parametrize("filler", ["GPU0 port: [4 ", "x", "\x1b[", "loss 0.1 on GPU0\n"])
def test_memory_does_not_grow_with_a_log_or_its_lines(saved, monkeypatch, filler):
    monkeypatch.setattr(text, "BLOCK", 16_000)
    path = saved(filler * (2_000_000 // len(filler)) + "\n" + MACHINE)
    tracemalloc.start()
    try:
        assert read_topology([path]).links == {"0-1": "NV4"}
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_the_command_reads_standard_input():
    command = [sys.executable, "-m", "pytest_gpucomm", "topo", "--json", "-"]
    pasted = MACHINE + p2p(2, {"0-1": "OK"})
    machine = json.loads(subprocess.run(command, input=pasted, capture_output=True, text=True, check=True).stdout)
    assert (len(machine["gpus"]), machine["links"], machine["p2p"]) == (2, {"0-1": "NV4"}, {"0-1": "OK"})
    assert machine["ports"][1] == {"device": "mlx5_0", "port": 2, "link_layer": "Ethernet", "active": False}


def test_the_commands_own_table_can_be_pasted_back(saved, capsys):
    assert main(["topo", str(saved(MACHINE)), str(saved(ibstat(PORTS), "ports.txt"))]) == 0
    shown = capsys.readouterr().out
    assert "mlx5_0:2  Ethernet    inactive" in shown
    assert read_topology([saved(shown)]).links == {"0-1": "NV4"}


@pytest.mark.parametrize("name", ["missing\x1b[2J.txt", "."])
def test_an_unreadable_file_is_bad_input(tmp_path, capsys, name):
    assert main(["topo", str(tmp_path / name)]) == 4
    message = capsys.readouterr().err
    assert "cannot be read" in message
    assert "\x1b" not in message
