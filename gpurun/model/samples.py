"""`samples.json`: all that an oracle or a benchmark observed, before any statistics.

`gpurun.analysis` turns it into the phase's metrics. Times are microseconds.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import Any, Literal

from gpurun.core.frozen import frozen
from gpurun.core.records import SPARSE
from gpurun.model.receipt import SAMPLES_FILE as SAMPLES_FILE

Mode = Literal["cold", "warm", "end_to_end"]
Cause = Literal[
    "value", "not_finite", "unstable", "shape", "type", "mutation", "out_of_bounds", "check",
    "thread", "tampering", "stream", "memoised", "load", "error", "crash", "hang",
    "compile", "memory", "output", "reference", "aliasing", "layout", "distribution",
]  # fmt: skip
#: What confined the untrusted code.
Sandbox = Literal["bubblewrap", "landlock", "none"]
#: What became of a built-in fault. `same`: on this case it is the right answer.
Fate = Literal["rejected", "accepted", "same"]


@frozen
class Device:
    kind: Literal["cpu", "cuda"]
    #: The processor's or the card's model.
    name: str
    torch: str
    #: torch's threads on the host.
    threads: int
    uuid: str | None = None
    cuda: str | None = None
    #: The last cache before memory, and what is swept to empty it in cold mode.
    cache_bytes: int = 0
    flush_bytes: int = 0
    #: From the card's memory clock and bus width.
    peak_bytes_per_second: float | None = None
    #: The highest clock of its multiprocessors.
    clock_mhz: int | None = None
    #: torch's global precision settings, as they stand unless a variant changes them.
    settings: Mapping[str, Any] = field(default_factory=dict)
    #: Where the variants ran, if they were isolated.
    sandbox: Sandbox | None = field(default=None, metadata=SPARSE)

    @property
    def label(self) -> str:
        if self.kind == "cuda":
            return self.name
        return f"CPU ({self.name}, {self.threads} thread{'s' * (self.threads != 1)})"


@frozen
class Element:
    """The worst element of a wrong output. Values are text, since JSON has no NaN."""

    output: str
    index: tuple[int, ...]
    got: str
    wanted: str
    allowed: str


@frozen
class Check:
    """How one variant fared on one case."""

    passed: bool
    cause: Cause | None = None
    reason: str | None = None
    element: Element | None = None
    #: Python that makes the failing call again.
    repeat: str | None = None
    #: The largest error seen, as a share of what the tolerance allows.
    error: float | None = None
    #: What a `check` function returned.
    details: Any = None
    #: The global settings that the variant changed. They were in force for it alone.
    settings: Mapping[str, Any] = field(default_factory=dict)


@frozen
class Witness:
    """An untrusted variant by the trusted process's clock, from new inputs to finished results."""

    #: How many calls each span holds.
    calls: int
    spans: tuple[float, ...]
    #: What a span held besides its calls, when trusted code made them.
    overheads: tuple[float, ...]
    #: How much of that lies on the untrusted side, which could skip it.
    slack_us: float


@frozen
class Series:
    """One sample for each round, as the clock read it."""

    us: tuple[float, ...]
    #: The GPU's clock just before each sample. Empty on a CPU.
    mhz: tuple[int, ...] = ()
    #: False: the variant waits for the device, so its samples include the host's time.
    gated: bool = True
    #: It runs on a stream of its own, so its samples come from CUPTI.
    traced: bool = field(default=False, metadata=SPARSE)
    #: Set where the samples are an untrusted process's own word.
    witness: Witness | None = field(default=None, metadata=SPARSE)


@frozen
class Timing:
    """One process's samples of one case. In a round every variant runs once, in random order."""

    process: int
    variants: Mapping[str, Series]
    #: The baseline once more, set up separately.
    control: Series | None = None
    #: What the timer itself adds to each sample here, and what an empty kernel or call takes without that.
    overhead_us: float = 0.0
    floor_us: float = 0.0
    #: By way of copying: times for moving the case's `bytes`, half of them read and half written.
    copies: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    #: Times of a large matrix product in the inputs' dtype, and its operations, if the case has `flops`.
    product: tuple[float, ...] = ()
    product_flops: float = 0.0
    #: What the rounds took of the budget.
    seconds: float = 0.0


@frozen
class Energy:
    """What the card's counter gained over whole steps of its own, while one variant ran without a pause."""

    joules: float
    seconds: float
    #: From one call to the next, in that time.
    call_us: float


@frozen
class Coverage:
    """What a case's inputs are able to show."""

    #: Whether the inputs, and the reference's outputs, differed between two seeds.
    inputs_vary: bool
    outputs_vary: bool
    #: Every floating input lies in [0, 1]; every one holds a single value.
    narrow: bool
    flat: bool
    #: Some input has an odd length in its last dimension.
    ragged: bool
    #: The dtype in which the reference gave the answer, or `native` for that of the inputs.
    basis: str = field(default="float64", metadata=SPARSE)


@frozen
class CaseRecord:
    case: Mapping[str, Any]
    #: A variant that crashed or hung on an earlier case is missing, as is a `must_fail` already rejected.
    checks: Mapping[str, Check] = field(default_factory=dict)
    must_fail: Mapping[str, Check] = field(default_factory=dict)
    faults: Mapping[str, Fate] = field(default_factory=dict)
    coverage: Coverage | None = None
    #: Why the case could not be run at all, while the others could.
    unfit: str | None = field(default=None, metadata=SPARSE)
    bytes: float | None = None
    flops: float | None = None
    #: By variant: the kernels that one call launches, or on a CPU the torch operators that it calls.
    kernels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    timings: tuple[Timing, ...] = ()
    #: Whether `flops` was counted from the reference; or the operator that kept it from being counted.
    flops_counted: bool = field(default=False, metadata=SPARSE)
    uncounted: str | None = field(default=None, metadata=SPARSE)
    #: By variant.
    peak_bytes: Mapping[str, int] = field(default_factory=dict, metadata=SPARSE)
    energy: Mapping[str, Energy] = field(default_factory=dict, metadata=SPARSE)


@frozen
class Samples:
    kind: Literal["oracle", "benchmark"]
    #: None: the phase ended before it saw a device.
    device: Device | None
    #: Name to function, as the spec writes it.
    variants: Mapping[str, str]
    cases: tuple[CaseRecord, ...] = ()
    must_fail: Mapping[str, str] = field(default_factory=dict)
    #: Variants left out by their `when`.
    skipped: Mapping[str, str] = field(default_factory=dict)
    inputs: str | None = None
    reference: str | None = None
    check: str | None = None
    tolerance: Any = None
    options: Mapping[str, Any] = field(default_factory=dict, metadata=SPARSE)
    seed: int = 0
    baseline: str | None = None
    mode: Mode = "cold"
    margin: float = 0.01
    #: The numbers of processes after which sampling may stop. Empty: `gpurun.benchmark/1`, which never did.
    looks: tuple[int, ...] = field(default=(), metadata=SPARSE)
    #: With `looks`: the number in the method's name. 3 tells revisions and configurations apart, and
    #: 4 gives revisions on a GPU a further look.
    method: Literal[2, 3, 4] = field(default=2, metadata=SPARSE)
    #: Of the variants that have one.
    configurations: Mapping[str, Any] = field(default_factory=dict, metadata=SPARSE)
    #: SHA-256 of each file of the snapshot that was loaded, by its path there.
    sources: Mapping[str, str] = field(default_factory=dict)
    #: Likewise by file name, for shared libraries from elsewhere, such as a build phase's.
    libraries: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    #: Why the phase ended before its last case, when no variant is to blame.
    error: str | None = None
    version: int = 1


def case_label(case: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in case.items()) or "the only case"


def by_device_clock(mode: Mode, *, gpu: bool) -> bool:
    """Whether a call is timed by events on the card. Otherwise it is by the host's clock."""
    return gpu and mode != "end_to_end"
