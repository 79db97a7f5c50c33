"""nvidia-smi's tables, however they were pasted."""

import csv
import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logs.printed import LINKS, PROSE, TABLE_PASTES, TITLES, grid, labelled_pairs, p2p, pairs, seeded, topo

from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.logs.matrix import MAX_GPUS
from pytest_gpucomm.logs.topology import read_topology

BRIDGED = topo(3, {"0-1": "NV4", "1-2": "PHB"})
nic_lists = st.lists(st.sampled_from(["mlx5_1", "mlx5_10", "mlx4_0", "mlx5_bond_0"]), unique=True)


@pytest.mark.parametrize("paste", TABLE_PASTES)
def test_links_survive_any_paste(saved, paste):
    @given(labelled_pairs(LINKS), nic_lists, st.integers(1, 3), st.booleans())
    @settings(seeded, max_examples=15)
    def check(table, nics, titles, numbered):
        machine = read_topology([saved(TABLE_PASTES[paste](topo(*table, nics, titles, numbered)))])
        assert (len(machine.gpus), machine.links, machine.nics) == (*table, nics)
        if paste != "tabs-lost":
            assert [gpu.numa_node for gpu in machine.gpus] == [n % 2 if titles > 1 else None for n in range(table[0])]

    check()


@given(labelled_pairs(["OK", "CNS", "GNS", "TNS", "NS", "DR"], fewest=2), st.sampled_from(sorted(TABLE_PASTES)))
@seeded
def test_peer_access_survives_any_paste(saved, table, paste):
    machine = read_topology([saved(TABLE_PASTES[paste](p2p(*table)))])
    assert (len(machine.gpus), machine.p2p, machine.links) == (*table, {})


@given(
    labelled_pairs(LINKS, fewest=2), st.sampled_from("|,;\t"), st.sampled_from([str, str.lower, str.title]), st.data()
)
@seeded
def test_a_recast_table_may_have_any_columns_in_any_order(saved, table, delimiter, case, data):
    gpus, links = table
    names = [*(f"GPU{n}" for n in range(gpus)), "NIC0"]
    rows = grid(names, lambda a, b: links.get(f"{min(a, b)}-{max(a, b)}", "PIX"))
    rows = [[*row, "0-3,8-11", str(n % 2), "looks fine"] for n, row in enumerate(rows)]
    order = data.draw(st.permutations(range(len(rows[0]))))
    header = list(map(case, ["", *names, *TITLES[:2], "Remarks"]))
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([row[n] for n in order] for row in [header, *rows])
    machine = read_topology([saved(text.getvalue())])
    assert (machine.links, machine.nics) == (links, ["NIC0"])
    assert [gpu.numa_node for gpu in machine.gpus] == [n % 2 for n in range(gpus)]


@given(labelled_pairs(LINKS, fewest=2), nic_lists, st.data())
@seeded
def test_no_cut_makes_a_smaller_machine(saved, table, nics, data):
    text = topo(*table, nics, numbered_nics=False)
    cut = data.draw(st.integers(0, text.rindex("X")))
    with pytest.raises(BadInput, match=r"line \d+"):
        read_topology([saved(text[:cut])])


@given(labelled_pairs(LINKS, fewest=2), st.data())
@seeded
def test_a_lost_line_is_refused(saved, table, data):
    lines = topo(*table).splitlines(keepends=True)
    del lines[data.draw(st.integers(0, len(lines) - 1))]
    with pytest.raises(BadInput, match=r"line \d+: the table is cut off"):
        read_topology([saved("".join(lines))])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            BRIDGED.replace("GPU1\tNV4", "GPU1\tNV2"),
            "line 3: the table contradicts itself: GPU1 to GPU0 is NV2, but line 2",
        ),
        (BRIDGED.replace(" X \tNV4", "NV4\t X "), "line 2: the table contradicts itself: row GPU0 must have X"),
        (BRIDGED.replace("PHB", "OK"), "line 3: the table contradicts itself: row GPU1 mixes"),
        (
            BRIDGED.replace("PHB", "WARP"),
            "line 3: the table is cut off or damaged: row GPU1 has 2 known labels, then 'WARP'",
        ),
        (BRIDGED + topo(3, {}), "line 5: this table contradicts that at"),
        (BRIDGED + p2p(2, {"0-1": "OK"}), "line 5: this table has 2 GPUs, but that at"),
        (PROSE, "nothing recognisable"),
        ("", "nothing recognisable"),
        ('"unclosed|GPU0|GPU1\nmore\n', "nothing recognisable"),
    ],
)
def test_refusals_name_the_line_and_the_cause(saved, text, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read_topology([saved(text)])


def test_each_file_must_hold_something(saved):
    with pytest.raises(BadInput, match=r"notes\.txt: nothing recognisable"):
        read_topology([saved(BRIDGED), saved(PROSE, "notes.txt")])


def test_commands_tell_p2p_tables_apart(saved):
    tables = {"r": {"0-1": "OK"}, "w": {"0-1": "OK", "1-0": "CNS"}, "a": {"0-1": "NS"}, "n": {"0-1": "NS"}}
    text = "".join(f"$ nvidia-smi topo -p2p {letter}\n{p2p(2, table)}" for letter, table in tables.items())
    machine = read_topology([saved(text)])
    assert (machine.p2p, machine.p2p_atomics) == ({"0-1": "OK", "1-0": "CNS"}, {"0-1": False})


@pytest.mark.parametrize("paste", [str, TABLE_PASTES["one-line"]])
def test_a_command_may_share_the_headers_line(saved, paste):
    machine = read_topology([saved(paste("$ nvidia-smi topo -p2p a " + p2p(2, {"0-1": "NS"})))])
    assert (machine.p2p, machine.p2p_atomics) == ({}, {"0-1": False})


def test_a_table_of_pcie_links_alone_does_not_pass_for_the_machines_links(saved):
    pcie = "$ nvidia-smi topo -mp\n" + topo(3, {})
    assert read_topology([saved(pcie)]).links == {}
    for text in BRIDGED + pcie, pcie + BRIDGED, "I did not run topo -mp.\n" + BRIDGED:
        assert read_topology([saved(text)]).links["0-1"] == "NV4"


def test_a_sentence_may_end_in_names_of_devices(saved):
    assert len(read_topology([saved(BRIDGED + "The slow pair is GPU0 NIC0\n")]).gpus) == 3


def test_the_largest_table_is_read(saved):
    assert list(read_topology([saved(topo(MAX_GPUS, {}))]).links) == pairs(MAX_GPUS)


@pytest.mark.parametrize("gpus", [MAX_GPUS + 1, 100_000])
def test_a_larger_one_is_refused_at_its_header(saved, gpus):
    with pytest.raises(BadInput, match=f"line 1: a table may have at most {MAX_GPUS} GPUs"):
        read_topology([saved("".join(f"\tGPU{n}" for n in range(gpus)) + "\tCPU Affinity\n")])
