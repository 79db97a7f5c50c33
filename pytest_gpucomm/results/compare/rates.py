"""Finds the transfer rates that fell between two runs."""

from collections.abc import Iterator

from pytest_gpucomm.machine.rates import Ends, Timing, rates_alone
from pytest_gpucomm.results.compare.change import Change, worse_if
from pytest_gpucomm.results.compare.matching import Matches
from pytest_gpucomm.results.coverage import all_paths
from pytest_gpucomm.results.lines import grouped
from pytest_gpucomm.results.links import link_name
from pytest_gpucomm.results.record import Report
from pytest_gpucomm.units import counted, rate

SAME_SIZE = 0.9  # Sizes within this ratio count as equal, since a size derived from free memory varies between runs.


def falls_of_links(
    old: Report, new: Report, gpus: dict[int, int], tolerance: float | None, *, without: set[Ends]
) -> Iterator[Change]:
    """Compare the links that both runs timed alone.

    `gpus` maps the GPUs' old numbers to their new ones. `without` has links, by their new numbers, that are already
    reported as slow.
    """
    was_busy = any(gpu.busy for report in (old, new) for gpu in report.machine.gpus)
    numbers: dict[int | None, int | None] = dict([(None, None), *gpus.items()])
    current = {ends: value for ends, value in rates_alone(all_paths(new)).items() if ends not in without}
    falls = []
    for (src, dst), reference in rates_alone(all_paths(old)).items():
        if src in numbers and dst in numbers and (now := current.get((numbers[src], numbers[dst]))):
            timing = Timing((src, dst), now, reference)
            is_worse = timing.is_very_slow and not was_busy if tolerance is None else _is_past(timing, tolerance)
            if is_worse or timing.is_slow:
                falls.append((is_worse, timing))
    for is_worse, group in grouped(falls, lambda fall: fall[0]).items():
        worst = min((timing for _, timing in group), key=lambda timing: timing.share)
        fall = _fall(worst, f"on {link_name(*worst.ends)}")
        text = f"bandwidth fell on {counted(len(group), 'link')} timed alone, {fall}"
        if is_worse and tolerance is not None:
            text += f", past the tolerance of {tolerance:g}%"
        remark = "; another program was using a GPU" if was_busy else ""
        topic = f"bandwidth fell on links timed alone{remark}"
        is_excused = was_busy and tolerance is None and worst.is_very_slow
        yield Change(text + remark, worse_if(is_worse, "warning"), topic, fall=1 - worst.share, is_excused=is_excused)


def falls_of_tests(matches: Matches, tolerance: float | None) -> Iterator[Change]:
    """Compare the rate of each test's fastest transfer.

    Other links may have been busy during that transfer, so a fall is a regression only if it exceeds a given
    `tolerance`.
    """
    falls, resized = [], 0
    for (before, after), (old_size, new_size) in zip(matches.pairs, matches.largest_sizes, strict=True):
        if before.bandwidth and after.bandwidth and after.outcome == "passed":
            if new_size < SAME_SIZE * old_size or old_size < SAME_SIZE * new_size:
                resized += 1
                continue
            timing = Timing((None, None), after.bandwidth, before.bandwidth)
            is_worse = tolerance is not None and _is_past(timing, tolerance)
            if is_worse or timing.is_slow:
                falls.append((is_worse, timing, after))
    for (is_worse, _), group in grouped(falls, lambda fall: (fall[0], fall[2].column)).items():
        _, worst, test = min(group, key=lambda fall: fall[1].share)
        text = f"bandwidth fell in {counted(len(group), 'test')}, {_fall(worst, f'in {test.id}')}"
        text += f", past the tolerance of {tolerance:g}%" if is_worse else "; was the GPU busy?"
        topic = "bandwidth fell in tests that were not timed alone"
        yield Change(text, worse_if(is_worse, "warning"), topic, fall=1 - worst.share)
    if resized:
        text = f"bandwidth was not compared in {counted(resized, 'test')} whose largest size differs"
        yield Change(text, "warning", "bandwidth was not compared in tests whose largest size differs")


def _is_past(timing: Timing, tolerance: float) -> bool:
    return 100 * (1 - timing.share) > tolerance


def _fall(timing: Timing, where: str) -> str:
    return f"by up to {1 - timing.share:.0%} ({rate(timing.reference)} -> {rate(timing.rate)} {where})"
