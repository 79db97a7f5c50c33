"""`torch_group` and the PyTorch example, on real PyTorch and gloo."""

import os
import re
import shutil
from pathlib import Path

import pytest
from ranks.test_launchers import RSH, TWO_HOSTS
from transport.user_runs import QUICK, shell

ROOT = Path(__file__).parents[2]

HEADER = """
import os
from pathlib import Path

import pytest

def total(group):
    import torch

    ones = torch.ones(3)
    torch.distributed.all_reduce(ones, group=group)
    return ones[0].item()
"""

NO_TORCH_IN_PYTEST = """
import os, sys

def pytest_unconfigure():
    if "GPUCOMM_RANK_PROCESS" not in os.environ:
        print("torch in pytest:", "torch" in sys.modules)
"""

A_SESSION = """
seen = []

def test_start(torch_group, gpu_group):
    import torch.distributed as dist

    assert (dist.get_backend(), torch_group.rank(), total(torch_group)) == ("gloo", gpu_group.rank, 2)
    seen.append(torch_group)
    rows = [row.split() for table in ("tcp", "tcp6") for row in Path("/proc/net", table).read_text().splitlines()]
    listening = [row[1].partition(":")[0] for row in rows if row[3] == "0A"]
    assert len(listening) >= 3 and set(listening) == {"0100007F"}  # the store, and each rank's gloo

def test_same_group(torch_group):
    import torch.distributed as dist

    assert seen == [torch_group]
    dist.destroy_process_group()

def test_after_it_was_destroyed(torch_group):
    assert total(torch_group) == 2 and len(seen) == 1

@pytest.mark.parametrize("memory", ["cuda"])
def test_cuda_memory(torch_group, memory): ...

def test_fails_with_calls_pending(torch_group):
    import torch

    torch.distributed.irecv(torch.ones(3), 1 - torch_group.rank())
    if torch_group.rank() == 0:
        torch.distributed.all_reduce(torch.full([3], 50.0), async_op=True)
    assert False

def test_after_a_failure(torch_group):
    assert total(torch_group) == 2

def test_cuda_tensor(torch_group):
    import torch

    torch.ones(3, device="cuda")
"""


@pytest.fixture
def run(tmp_path):
    def run(tests, options="", site="TORCH_SITE", **arguments):
        (tmp_path / "test_it.py").write_text(HEADER + tests)
        return shell(tmp_path, f"pytest {QUICK} {options}", PYTHONPATH=os.environ[site], **arguments)

    return run


def two_hosts(folder):
    (folder / "rsh").write_text(RSH)
    (folder / "rsh").chmod(0o755)
    return ["unshare", "-rn", "sh", "-c", TWO_HOSTS, "-"]


def test_a_session_on_the_simulator(run, tmp_path):
    (tmp_path / "conftest.py").write_text(NO_TORCH_IN_PYTEST)
    done = run(A_SESSION, "--gpucomm-sim=pcie-2", prefix=two_hosts(tmp_path))
    assert {name: outcome for name, outcome in done.outcomes.items() if outcome != "passed"} == {
        "test_cuda_memory[cuda]": "skipped",
        "test_fails_with_calls_pending": "failed",
        "test_cuda_tensor": "failed",
    }
    assert len(done.outcomes) == 7 and "torch in pytest: False" in done.output
    assert 'cannot run device="cuda" code' in done.results["test_cuda_memory[cuda]"]["message"]
    assert """1 failure: the simulator cannot run PyTorch's device="cuda" code.""" in done.output
    assert 'gpu_requires("hardware")' in done.output


WRITTEN_FOR_TORCHRUN = """
RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torchrun = pytest.mark.gpu_ranks(2, torchrun=True)

@torchrun
@pytest.mark.parametrize("again", range(3))
def test_own_group(again):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    assert (dist.get_rank(), int(os.environ["LOCAL_RANK"]), total(None)) == (RANK, RANK, SIZE) and SIZE == 2
    rows = [row.split() for table in ("tcp", "tcp6") for row in Path("/proc/net", table).read_text().splitlines()]
    assert {row[1].partition(":")[0] for row in rows if row[3] == "0A"} == {"0100007F"}
    assert dist.is_torchelastic_launched()
    dist.destroy_process_group()

@pytest.fixture(scope="module")
def lasting_group():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()

@torchrun
@pytest.mark.parametrize("again", range(2))
def test_group_of_a_fixture(lasting_group, again):
    import torch.distributed as dist

    assert total(dist.new_group()) == 2  # A new group meets through the store of the first.

def test_other_ranks_have_no_variables(torch_group):
    assert total(torch_group) == 2 and "RANK" not in os.environ

kept = []

def test_gloo_joins_a_group_for_gpus(torch_group, request):
    import torch, torch.distributed as dist
    from pytest_gpucomm.plugin.fixtures.torch import torch_world

    store = dist.distributed_c10d._get_default_store()
    group = dist.ProcessGroup(store, torch_group.rank(), 2)  # Its backend for CUDA stands in for NCCL.
    stand_in = dist.ProcessGroupGloo(dist.PrefixStore("stand-in", store), group.rank(), 2)
    group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, stand_in)
    group._set_group_name("ours")
    kept.append(group)  # PyTorch 2.6 can hang when a gloo group is freed right after a call.
    torch_world(request.config)._add_gloo(group, store)
    assert (total(group), group.group_name) == (2, "ours")
"""


@pytest.mark.parametrize("site", ["TORCH_SITE", "OLDEST_TORCH_SITE"])
def test_tests_written_for_torchrun_and_torch_group_on_the_newest_and_the_oldest_pytorch(run, tmp_path, site):
    done = run(WRITTEN_FOR_TORCHRUN, site=site, prefix=two_hosts(tmp_path))
    assert list(done.outcomes.values()) == ["passed"] * 7 and done.status == 0
    assert ("Loaded: torch 2.6." in done.output) == (site == "OLDEST_TORCH_SITE")


def test_ranks_on_two_hosts(run, tmp_path):
    launcher = "mpiexec -launcher rsh -launcher-exec ./rsh -iface to-b -hosts 10.9.0.1,10.9.0.2 -n {n}"
    tests = "def test_sum(torch_group, gpu_group): assert total(torch_group) == len(set(gpu_group.hosts)) == 2"
    done = run(tests, f"--gpucomm-launcher='{launcher}'", prefix=two_hosts(tmp_path))
    assert done.outcomes == {"test_sum": "passed"} and "Loaded: torch 2." in done.output


def test_the_reproducer_shows_that_gloo_mishandles_strided_tensors(tmp_path):
    done = shell(tmp_path, f"python {ROOT}/reproducers/torch_gloo_strided.py", PYTHONPATH=os.environ["TORCH_SITE"])
    assert done.status == 1 and "after broadcast, rank 1" in done.output and "after all_reduce, rank 0" in done.output


A_PEER_DIES = """
@pytest.mark.gpu_ranks(3, may_die=[1])
def test_survivors(torch_group, gpu_group):
    if gpu_group.rank == 1:
        os._exit(9)
    import torch

    with pytest.raises(RuntimeError, match="by peer"):
        torch.distributed.recv(torch.ones(3), 1)
    gpu_group.barrier()
"""


def test_a_peer_may_die_on_a_machine_with_no_gpu(run):
    done = run(A_PEER_DIES)
    assert done.outcomes == {"test_survivors": "passed"} and done.status == 0


PLANTED = """
from test_manual import Messages
from pytest_gpucomm import CollectiveSuite, TransportSuite

@pytest.mark.gpu_ranks(2)
class TestLosesSigns(CollectiveSuite):
    name, operations = "unsigned", ("all_reduce",)
    arrays = "torch"

    @pytest.fixture
    def collectives(self, distributed):
        def all_reduce(dst, src, dtype, op, sound=distributed.all_reduce):
            src.abs_()
            return sound(dst, src, dtype, op)

        distributed.all_reduce = all_reduce
        return distributed

class WholeWords(Messages):
    def send(self, buf, peer):
        return super().send(buf[: max(1, len(buf) // 4 * 4)], peer)

class TestDropsTheTail(TransportSuite):
    name, operations = "words", ("send",)
    arrays = "torch"

    @pytest.fixture
    def transport(self, torch_group):
        import torch.distributed as dist

        return WholeWords(dist)
"""


def test_the_example_and_the_manual_pass_on_gloo_and_planted_bugs_fail(run, tmp_path):
    shutil.copytree(ROOT / "conftest_examples/torch_all_reduce", tmp_path, dirs_exist_ok=True)
    code = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/how-to/pytorch.md").read_text())
    (tmp_path / "test_manual.py").write_text("".join(code))
    planted = "TestLosesSigns::test_all_reduce[float32]", "TestDropsTheTail::test_sizes[send]"
    done = run(PLANTED, "test_all_reduce.py test_manual.py " + " ".join(f"test_it.py::{name}" for name in planted))
    assert {name for name, outcome in done.outcomes.items() if outcome == "failed"} == set(planted)
    for name, outcome in done.outcomes.items():
        if name.startswith(("TestGloo::", "test_sum", "test_own_group")):
            assert outcome == ("skipped" if re.search("test_(graph|stream_order|layouts)", name) else "passed")
    assert done.outcomes["TestGloo::test_late_rank[3ranks-all_reduce-bfloat16]"] == "passed"
    assert done.outcomes["TestGlooMessages::test_order[send]"] == "passed"
    assert re.search(r"link +gloo +unsigned +words\nhost->host +host +ok +FAIL +FAIL", done.output)
    signs, tail = (done.results[name]["findings"] for name in planted)
    assert "sign" in signs[0]["sentence"]
    assert [(each["kind"], each["stop"] - each["start"]) for each in tail] == [("unwritten", 1)]
