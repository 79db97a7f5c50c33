"""Suggests what to try when copies between GPUs fail, based on where they fail and on the machine's PCIe settings.

NVIDIA's guides say that a translating IOMMU can corrupt PCIe peer copies on bare metal, and that ACS can slow or hang
them. A run cannot prove that either setting caused a failure, so the advice only names suspects.
"""

from collections.abc import Iterator

from pytest_gpucomm.machine.topology import UNKNOWN_LINK, WINDOWS, Topology, nvlink_count
from pytest_gpucomm.results.causes.observations import Observation, copied_by, observe
from pytest_gpucomm.results.coverage import having
from pytest_gpucomm.results.hosts import by_host
from pytest_gpucomm.results.lines import grouped, some
from pytest_gpucomm.results.record import Report
from pytest_gpucomm.units import rounded_size


def p2p_advice(report: Report) -> list[str]:
    """Return advice for the failed copies between two GPUs of one host, if there are any."""
    found = [(host, text) for host, own in by_host(report).items() for text in _advice(own)]
    return [
        f"on {some(host for host, _ in alike)}: {text}" if report.other_machines else text
        for text, alike in grouped(found, lambda each: each[1]).items()
    ]


def _advice(report: Report) -> list[str]:
    if not having(report, "failed"):
        return []
    failures, passes = (list(filter(_is_local_copy, each)) for each in observe(report))
    between_gpus = [each for each in failures if _values([each], "link")]
    if not between_gpus:
        return []
    if any(_needs_no_peer_access(each) for each in failures):
        return ["Copies that use no peer access fail too, so peer settings such as ACS do not explain it all."]

    advice, on_windows = [], report.machine.system == WINDOWS
    links = _values(between_gpus, "link")
    staged = [each for each in passes if ("access", "off") in each.traits]
    if links <= _values(staged, "link"):
        for_nccl = "" if on_windows else "; for NCCL, NCCL_P2P_DISABLE=1"
        advice.append(f"These pairs pass with peer access off, so leave it off for now{for_nccl}.")
    kinds = _values(between_gpus, "link_kind") - {UNKNOWN_LINK}
    on_nvlink = {kind for kind in kinds if nvlink_count(kind)}
    if on_windows:  # Windows exposes neither the IOMMU's state nor the ACS setting.
        advice.append("Try another driver, then the firmware's settings for the IOMMU, ACS and Resizable BAR.")
    elif on_nvlink:
        advice.append("Copies over NVLink fail: see `nvidia-smi nvlink -e`, and look for Xids in dmesg.")
    elif kinds:
        advice += _pcie_suspects(report.machine, _values(between_gpus, "gpu"))
    return advice


def _is_local_copy(observation: Observation) -> bool:
    """Return whether this is a copy within one host.

    Process failures and users' own assertions are left out, because they may have nothing to do with a copy.
    """
    result = observation.result
    if result.process_failure:
        return False
    return result.family == "p2p" or bool(observation.path and copied_by(observation))


def _needs_no_peer_access(failure: Observation) -> bool:
    if not failure.path:
        return failure.result.factors.get("access") == "off"
    # In a test of several GPUs, a damaged copy to the host may only repeat the damage of an earlier peer copy.
    is_local = failure.path.src is None or (not _values([failure], "link") and len(failure.result.gpus) == 1)
    return is_local or ("access", "off") in failure.traits


def _values(observations: list[Observation], factor: str) -> set[str]:
    return {str(value) for each in observations for name, value in each.traits if name == factor}


def _pcie_suspects(machine: Topology, involved: set[str]) -> Iterator[str]:
    gpus = [gpu for gpu in machine.gpus if str(gpu.index) in involved]
    small = [gpu.bar1 for gpu in gpus if gpu.bar1 and gpu.memory and gpu.bar1 < gpu.memory]
    if machine.iommu == "translating":
        yield (
            "The IOMMU is in translation mode, which can corrupt PCIe peer copies. "
            "On bare metal, turn the IOMMU off or try iommu=pt."
        )
    if machine.acs:
        yield "ACS redirects peer traffic to the CPU, which can slow or hang it. On bare metal, turn ACS off."
    if small:
        yield (
            f"BAR1 ({rounded_size(min(small))}) is smaller than the GPU's memory. "
            "If the driver maps peers through it, turn Resizable BAR on."
        )
    bar1_is_known = gpus and all(gpu.bar1 and gpu.memory for gpu in gpus)
    known = {"the IOMMU": machine.iommu, "ACS": machine.acs is not None, "BAR1": bar1_is_known}
    if unknown := [name for name, is_known in known.items() if not is_known]:
        names = " or ".join(filter(None, (", ".join(unknown[:-1]), unknown[-1])))
        if machine.simulated:
            yield f"On a real machine, {names} can break PCIe peer copies, and `gpucomm doctor` reads them."
        else:
            yield f"Could not read {names}, which can break PCIe peer copies: try `gpucomm doctor` as root."
    elif machine.iommu != "translating" and not machine.acs and not small:
        iommu = "off" if machine.iommu == "off" else "in passthrough"
        yield f"The IOMMU is {iommu}, ACS is off and BAR1 covers the memory. Try another driver, then other slots."
