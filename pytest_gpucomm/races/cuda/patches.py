"""Instruments kernels, so that a rerun can list their loads and stores, or hold warps in front of them.

Each launch that is surveyed or held gets a plan in GPU memory, which the device function in `patch.cu` reads. A plan is
a hash table of instructions. In a survey, the table starts empty, and the device function adds each instruction that it
sees. For a hold, this module fills the table with the instructions to hold before the launch.
"""

import ctypes
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from pytest_gpucomm.device.cuda_calls import checked
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.race_record import AccessKind
from pytest_gpucomm.races.cuda.contexts import SearchedContext, compiled, current
from pytest_gpucomm.races.cuda.sanitizer import LaunchData, ResourceModuleData, Sanitizer
from pytest_gpucomm.races.messages import Rerun, SeenAccess, StepSite
from pytest_gpucomm.races.symbols import readable_name
from pytest_gpucomm.units import MiB

SLOTS = 1024
_NARROW_FIELDS = "warps", "flags", "executions", "microseconds"
SLOT = np.dtype([("key", "<u8"), ("release_time", "<u8"), *((name, "<u4") for name in _NARROW_FIELDS)])
PLAN = np.dtype([("kernel_start", "<u8"), ("has_holds", "<u8"), ("slots", SLOT, SLOTS)])
PATCH_OPTION = "--ptxas-options=--compile-as-tools-patch"

_KINDS: dict[int, AccessKind] = {2: "store", 3: "atomic"}  # by a slot's flags
_LARGEST_KEPT_CUBIN = 16 * MiB


class KernelPatches:
    def __init__(self, sanitizer: Sanitizer) -> None:
        self.gaps: list[str] = []
        self._sanitizer = sanitizer
        self._contexts: dict[int, SearchedContext] = {}  # contexts that have loaded `patch.cu`
        self._modules: dict[int, tuple[int, set[str]]] = {}  # by module: its context and its known kernels
        # The cubin of each module that was loaded during the search. It is empty if the cubin has no line information.
        self._cubins: dict[int, bytes] = {}
        self._patched: set[int] = set()
        self._wanted: frozenset[str] = frozenset()  # the kernels that this rerun instruments
        self._initial_plans = np.zeros(0, PLAN)  # This rerun's plans, which are copied to each context.
        self._plans: dict[int, tuple[int, int]] = {}  # by context: the address and the size of its plans
        self._plan_numbers: dict[StepSite, int] = {}
        # For each launch that has a plan: its context, its cubin, and the address of its kernel.
        self._launched: dict[StepSite, tuple[SearchedContext, bytes | None, ctypes.c_uint64]] = {}

    def begin(self, rerun: Rerun, rank: int, contexts: Collection[SearchedContext]) -> None:
        """Make the plans of this rank's launches, and prepare the existing contexts for the rerun."""
        self.gaps, self._launched, self._wanted = [], {}, rerun.patched
        launches = dict.fromkeys([*rerun.surveyed, *(access.launch for access in rerun.held_warps)])
        own_launches = [launch for launch in launches if launch.rank == rank]
        self._plan_numbers = {launch: number for number, launch in enumerate(own_launches)}
        self._initial_plans = np.zeros(len(own_launches), PLAN)
        for access in rerun.held_warps:
            if access.launch in self._plan_numbers:
                _add_hold(self._initial_plans[self._plan_numbers[access.launch]], access)
        self._contexts = {handle: context for handle, context in self._contexts.items() if context in contexts}
        for context in contexts:
            self.prepare(context)
        if not rerun.patched:
            self._unpatch()

    def prepare(self, context: SearchedContext) -> None:
        """Upload the rerun's plans to a context, and patch those of the context's modules that have a wanted kernel."""
        if not self._wanted:
            return
        if self._contexts.get(context.handle) is not context:
            self._sanitizer.add_patches(context.handle, compiled("patch.cu", context.arch, PATCH_OPTION))
            self._contexts[context.handle] = context
            self._plans.pop(context.handle, None)  # A context that was reset keeps its handle, but not its memory.
        if len(self._initial_plans):
            self._upload_plans(context)
        for module in list(self._modules):
            self._patch_if_wanted(module)

    def end_search(self) -> None:
        """Undo all patches. Also forget the modules, because no callback will report their unloading from now on."""
        self._wanted = frozenset()
        self._unpatch()
        self._modules.clear()
        self._cubins.clear()

    def on_module_loaded(self, loaded: ResourceModuleData) -> None:
        """Keep the line information of a newly loaded module, and patch the module if it has a wanted kernel.

        `begin` cannot patch such a module in advance. A new process loads all its modules during the rerun, and a test
        may load its module again in every run.
        """
        # A large cubin is never kept. It is read only to find out whether it has a kernel that must be patched.
        is_small = loaded.cubinSize <= _LARGEST_KEPT_CUBIN
        is_needed = loaded.pCubin and (is_small or self._wanted)
        cubin = ctypes.string_at(loaded.pCubin, loaded.cubinSize) if is_needed else b""
        kernels = {name for name in self._wanted if f".text.{name}\0".encode() in cubin}
        self._modules[loaded.module] = loaded.context, kernels
        self._cubins[loaded.module] = cubin if is_small and b".debug_line\0" in cubin else b""
        self._patch_if_wanted(loaded.module)

    def on_module_unloading(self, module: int) -> None:
        self._modules.pop(module, None)
        self._cubins.pop(module, None)
        self._patched.discard(module)

    def on_launch(self, launch: LaunchData, site: StepSite | None) -> None:
        self._modules.setdefault(launch.module, (launch.context, set()))[1].add(launch.functionName.decode())
        if site in self._plan_numbers and site and launch.module in self._patched:
            plan = self._plan_address(launch.context, site)
            start = ctypes.c_uint64(self._sanitizer.start_address(launch))
            self._launched[site] = self._contexts[launch.context], self._cubins.get(launch.module), start
            self._sanitizer.write_before(launch, plan, start)
            self._sanitizer.set_launch_data(launch, plan)

    def surveyed_accesses(self, rerun: Rerun, process: str) -> list[SeenAccess]:
        """Read what the surveyed launches of this process executed. The GPUs must be idle."""
        accesses = []
        for site in self._plan_numbers:
            if site not in rerun.surveyed or site.process != process:
                continue
            if site not in self._launched:
                self._note_gap(site.name, "its launch could not be instrumented")
                continue
            context, cubin, _ = self._launched[site]
            if not context.is_alive:
                self._note_gap(site.name, "the test destroyed or reset its CUDA context")
                continue
            plan = np.empty(1, PLAN)
            with current(context.handle):
                checked(cu.cuMemcpyDtoH, plan.ctypes.data, self._plan_address(context.handle, site), plan.nbytes)
            slots = plan["slots"][plan["slots"]["key"] != 0]
            if len(slots) == SLOTS:
                self._note_gap(site.name, f"only {SLOTS:,} of its loads and stores were listed")
            for key, _, warps, flags, executions, _ in slots.tolist():
                offset = ctypes.c_int64(key - 1).value  # Signed, since a called function may precede the kernel.
                kind, line = _KINDS.get(flags, "load"), _line(cubin, site, offset)
                accesses.append(SeenAccess(site, offset, kind, warps, line, executions))
        return accesses

    def _plan_address(self, context: int, launch: StepSite) -> int:
        return self._plans[context][0] + self._plan_numbers[launch] * PLAN.itemsize

    def _patch_if_wanted(self, module: int) -> None:
        context, kernels = self._modules[module]
        if kernels.isdisjoint(self._wanted) or module in self._patched or context not in self._contexts:
            return
        try:
            with current(context):
                self._sanitizer.patch(module, "gpucomm_before_access")
            self._patched.add(module)
        except Unavailable as refusal:
            for kernel in kernels & self._wanted:
                self._note_gap(kernel, str(refusal))

    def _unpatch(self) -> None:
        while self._patched:
            module = self._patched.pop()
            with current(self._modules[module][0]):
                self._sanitizer.unpatch(module)

    def _upload_plans(self, context: SearchedContext) -> None:
        plans = self._initial_plans
        address, size = self._plans.get(context.handle, (0, 0))
        with current(context.handle):
            if size < plans.nbytes:
                if address:
                    checked(cu.cuMemFree, address)
                address = int(checked(cu.cuMemAlloc, plans.nbytes))
                self._plans[context.handle] = address, plans.nbytes
            context.write(address, plans.ctypes.data, plans.nbytes)

    def _note_gap(self, symbol: str, reason: str) -> None:
        self.gaps.append(f"The kernel {readable_name(symbol)} was not searched in full: {reason}.")


def _add_hold(plan: Any, access: SeenAccess) -> None:
    key, slots = (access.offset + 1) % 2**64, plan["slots"]
    index = key // 16 % SLOTS
    while slots[index]["key"] not in (0, key):
        index = (index + 1) % SLOTS
    slots[index] = key, 0, access.warps, 0, 0, int(access.delay * 1e6)
    plan["has_holds"] = True


def _line(cubin: bytes | None, launch: StepSite, offset: int) -> str | None:
    if cubin is None:
        return None
    if cubin:
        with suppress(Exception):  # A finding is still useful if the line table cannot be read.
            from pytest_gpucomm.races.cuda.source_lines import source_line

            return source_line(cubin, launch.name, offset)
    return ""
