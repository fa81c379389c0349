"""One plan in which other revisions of a project are built, and measured beside each other.

The oracle, the inputs, the machines and the bounds are the working tree's. A revision brings its sources, its
Python packages, its `run` phases, its variants and their variables.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace
from pathlib import Path
from typing import Any

from gpurun.compiler.compile import Located, Options, compile_request, compile_stored
from gpurun.compiler.translating import Translator
from gpurun.core.errors import UsageError
from gpurun.core.files import inside
from gpurun.core.frozen import frozen
from gpurun.core.records import encode
from gpurun.evidence.run import Run
from gpurun.model.kinds import KINDS
from gpurun.model.phase import Expectation, Hardware, Image, Phase, group_of, with_needs
from gpurun.model.revisions import LABEL_LENGTH, marked, sources_folder
from gpurun.plan.build import select
from gpurun.plan.digest import plan_digest
from gpurun.plan.model import Plan, PlannedRevision
from gpurun.review.timed import counterparts, margin_between_revisions
from gpurun.spec.model import Spec
from gpurun.spec.repository import git
from gpurun.spec.revisions import Revision

#: What a job takes from its image alone, so that all revisions share the working tree's.
_SYSTEM = ("base", "dockerfile", "apt", "files", "run")


class Unbuildable(UsageError):
    """A revision cannot take part, whatever is run."""


@frozen
class Pairing:
    #: The first is compared with the second, or with the working tree.
    revisions: Sequence[Revision]
    #: What each is compiled with, where that is not what the working tree is.
    options: Mapping[str, Options] = field(default_factory=dict)
    #: Phases, with their needs. Default: those that are timed, or else all that can be compared.
    only: Sequence[str] = ()
    margin: float | None = None
    #: To time just this variant, on just this case.
    variants: Sequence[str] = ()
    case: Mapping[str, Any] | None = None


def _is_paired(phase: Phase) -> bool:
    return KINDS[phase.kind].paired


def _counterparts(ours: Mapping[str, Phase], theirs: Mapping[str, Phase]) -> dict[str, Phase]:
    """For each phase with variants, the revision's: by name, then by group, then the one that was renamed."""
    found = {}
    for kind in {phase.kind for phase in ours.values() if _is_paired(phase)}:
        old, new = ({p.group: p for p in side.values() if p.kind == kind} for side in (theirs, ours))
        for was, group in counterparts(list(old), list(new), {}).items():
            for name in (name for name, phase in ours.items() if phase.group == group):
                found[name] = theirs.get(was + name[len(group) :], old[was])
    return found


def _lend(checkout: Revision, located: Located, spec: Spec) -> list[str]:
    """Give a revision the working tree's spec, and what it lacks of the files that were written for that."""
    named = encode(list(spec.phases.values())).decode() + encode(list(spec.images.values())).decode()
    tracked = set(map(os.fsdecode, git(located.workdir, "ls-files", "-z").split(b"\0")))
    wanted = [file.path for file in located.files if file.path in named or file.path not in tracked]
    lent = []
    for path in (*located.specs, *wanted):
        original = Path(os.path.normpath(located.workdir / path))
        if not original.is_relative_to(checkout.source) or (checkout.own(original) and path in wanted):
            continue
        copy = Path(os.path.realpath(checkout.root / original.relative_to(checkout.source)))
        if checkout.holds(copy):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(original, copy)
            lent.append(path)
    return lent


class _Joiner:
    def __init__(self, path: Path, options: Options, pairing: Pairing) -> None:
        self._path, self._options, self._pairing = path, options, pairing
        self.revisions: dict[str, PlannedRevision] = {}
        self.plans: dict[str, Plan] = {}

    def __call__(self, spec: Spec, located: Located) -> Spec:
        everything, pairing = spec.phases, self._pairing
        comparable = [p for p in everything.values() if _is_paired(p) or p.measure is None]
        timed = [phase for phase in comparable if KINDS[phase.kind].timed]
        spec = select(spec, pairing.only or [phase.name for phase in timed or comparable])
        if pairing.case is not None:
            spec = _without_oracles(spec)
        paired = {name: self._own(p, spec) for name, p in spec.phases.items() if _is_paired(p)}
        # With two revisions, the working tree only supplies the oracle and what that needs.
        kept = with_needs(spec.phases, paired) if pairing.revisions[1:] else spec.phases.keys()
        self._images: dict[str, Image] = dict(spec.images)
        self._hardware: dict[str, Hardware] = dict(spec.hardware)
        added: dict[str, Phase] = {}
        remote = dict(spec.remote_inputs)
        for checkout in pairing.revisions:
            label = checkout.commit[:LABEL_LENGTH]
            plan, lent = self._compile(checkout, located, spec, everything)
            self.plans[label], images = plan, dict[str, Image]()
            needed = [name for name in spec.phases if name in plan.phases and not plan.phases[name].measure]
            for name, theirs in _counterparts(everything, plan.phases).items():
                if name in paired:
                    paired[name] = self._with_rival(paired[name], theirs, plan, label, spec)
                    images.setdefault(paired[name].image, plan.images[theirs.image])
                    needed += _runs_among(theirs.needs, plan)
            built = with_needs(plan.phases, needed)
            for theirs in (p for p in plan.phases.values() if p.name in built and p.measure is None):
                added[marked(theirs.name, label)] = self._adopted(theirs, plan, label, spec, images)
            remote = {**plan.remote_inputs, **remote}
            self.revisions[label] = PlannedRevision(
                checkout.name, checkout.commit, plan.sources, images, tuple(self._notes(images, lent))
            )
        if idle := [name for name, phase in paired.items() if not phase.measure.variants]:
            raise Unbuildable(f"neither revision has the variants of {idle[0]}")
        phases = added | {name: paired.get(name, p) for name, p in spec.phases.items() if name in kept}
        # Nothing is copied into the working tree.
        evidence = {**spec.evidence, "copy": {}}
        return replace(
            spec,
            phases=phases,
            images=self._images,
            hardware=self._hardware,
            remote_inputs=remote,
            evidence=evidence,
        )

    def _compile(
        self, checkout: Revision, located: Located, spec: Spec, everything: Mapping[str, Phase]
    ) -> tuple[Plan, list[str]]:
        """By its own spec, if that has the phases; else by the working tree's, with the files that took."""
        path, lent = checkout.root / self._path.relative_to(checkout.source), list[str]()
        wanted = {name for name, phase in spec.phases.items() if _is_paired(phase)}

        def compiled(options: Options) -> Plan:
            options = replace(
                options, only=(), bounded=False, spare_overrides=True, inputs_from=located.workdir
            )
            plan = compile_request(path, replace(options, read_inputs=False), checkout)
            return (
                compile_request(path, options, checkout) if plan.inputs.keys() - spec.inputs.keys() else plan
            )

        try:
            plan = compiled(self._pairing.options[checkout.commit]) if checkout.own(self._path) else None
            shared = plan and (_counterparts(everything, plan.phases) if wanted else plan.phases)
            if not (
                plan
                and shared
                and (wanted <= shared.keys() if wanted else shared.keys() & spec.phases.keys())
            ):
                lent = _lend(checkout, located, spec)
                plan = compiled(self._options)
        except UsageError as error:
            raise Unbuildable(f"the spec does not compile at {checkout.name}:\n{error}") from None
        assert plan.origin
        sources = {plan.origin.workdir / file.path for file in plan.sources.files}
        if absent := [name for name in checkout.absent if checkout.root / name in sources]:
            remedy = f"Fetch it: git lfs fetch origin {checkout.commit}"
            raise Unbuildable(f"this clone lacks {absent[0]} of {checkout.name}, in Git LFS", remedy=remedy)
        return plan, lent

    def _own(self, phase: Phase, spec: Spec) -> Phase:
        """Without its expectations, which speak of its own variants alone."""
        pairing, settings = self._pairing, phase.measure
        if getattr(settings, "isolate", False):
            raise UsageError(f"{phase.group} has `isolate`, and revisions are compared without a sandbox")
        settings = replace(settings, variants={} if pairing.revisions[1:] else settings.variants)
        if KINDS[phase.kind].timed:
            gpu = bool(spec.hardware[phase.hardware].gpu)
            usual = margin_between_revisions(settings.margin, settings.mode, gpu=gpu)
            margin = usual if pairing.margin is None else pairing.margin
            cases = settings.cases if pairing.case is None else [dict(pairing.case)]
            baseline = settings.baseline if settings.variants else None
            settings = replace(settings, margin=margin, cases=cases, baseline=baseline, energy=False)
        return replace(phase, measure=settings, expect=(), cache=False)

    def _with_rival(self, phase: Phase, theirs: Phase, plan: Plan, label: str, spec: Spec) -> Phase:
        translator = Translator(label, plan.params, spec.params.values)
        chosen = [name for name in self._pairing.variants if name in theirs.measure.variants]
        variants = {
            marked(name, label): replace(variant, when=translator.condition(variant.when))
            for name, variant in theirs.measure.variants.items()
            if name in chosen or not chosen
        }
        return replace(
            phase,
            measure=replace(phase.measure, variants={**phase.measure.variants, **variants}),
            needs=(*phase.needs, *(marked(need, label) for need in _runs_among(theirs.needs, plan))),
            rivals={**phase.rivals, label: translator.template(theirs.env)},
            inputs=tuple(dict.fromkeys((*phase.inputs, *theirs.inputs))),
        )

    def _adopted(self, theirs: Phase, plan: Plan, label: str, spec: Spec, images: dict[str, Image]) -> Phase:
        translator = Translator(label, plan.params, spec.params.values)
        like = spec.phases.get(theirs.name) or next(reversed(list(spec.phases.values())))
        image, hardware = like.image, theirs.hardware
        if images.setdefault(image, plan.images[theirs.image]) != plan.images[theirs.image]:
            image = f"{theirs.image}@{label}"
            self._images[image], images[image] = self._images[like.image], plan.images[theirs.image]
        if theirs.name in spec.phases:
            hardware = like.hardware
        elif self._hardware.get(hardware) != plan.hardware[hardware]:
            self._hardware[hardware := f"{hardware}@{label}"] = plan.hardware[theirs.hardware]
        return replace(
            theirs,
            name=marked(theirs.name, label),
            group=marked(theirs.group, label),
            revision=label,
            needs=tuple(marked(need, label) for need in _runs_among(theirs.needs, plan)),
            image=image,
            hardware=hardware,
            backend=like.backend,
            timeout=theirs.timeout or like.timeout,
            run=translator.template(theirs.run),
            env=translator.template(theirs.env),
            when=translator.condition(theirs.when),
            expect=tuple(
                Expectation(translator.expression(one.that), translator.condition(one.when))
                for one in theirs.expect
            ),
        )

    def _notes(self, images: Mapping[str, Image], lent: Sequence[str]) -> Iterator[str]:
        if lent:
            yield f"has no such spec of its own, and was given the working tree's {', '.join(lent[:8])}"
        pairs = [(image, self._images[name]) for name, image in images.items()]
        if keys := [key for key in _SYSTEM if any(getattr(a, key) != getattr(b, key) for a, b in pairs)]:
            yield f"ran in the working tree's image, although its own has another {', '.join(keys)}"


def _runs_among(needs: Sequence[str], plan: Plan) -> list[str]:
    """With what each measuring phase needs in its place, since only the working tree's are run."""
    found: dict[str, None] = {}
    for need in needs:
        phase = plan.phases.get(need) or plan.phases[plan.groups()[group_of(need)][0]]
        found |= dict.fromkeys(_runs_among(phase.needs, plan) if phase.measure else [need])
    return list(found)


def _without_oracles(spec: Spec) -> Spec:
    """A benchmark checks the case that it times, and the run that chose that case has proved the oracle."""
    left = {name: p for name, p in spec.phases.items() if KINDS[p.kind].timed or not _is_paired(p)}

    def needs(phase: Phase) -> Iterator[str]:
        for need in phase.needs:
            gone = [p for p in spec.phases.values() if need in (p.name, p.group) and p.name not in left]
            yield from (inner for p in gone for inner in needs(p)) if gone else [need]

    return replace(
        spec, phases={name: replace(p, needs=tuple(dict.fromkeys(needs(p)))) for name, p in left.items()}
    )


def _with_revisions(plan: Plan, revisions: Mapping[str, PlannedRevision], places: Mapping[str, Path]) -> Plan:
    assert plan.origin
    plan = replace(plan, revisions=revisions, origin=replace(plan.origin, revisions=places))
    return replace(plan, digest=plan_digest(plan))


def compile_paired(path: Path, options: Options, pairing: Pairing) -> Plan:
    """The plan's sources are in the revisions' folders, so those have to last until the run is created."""
    joiner = _Joiner(Path(os.path.realpath(path)), options, pairing)
    plan = compile_request(path, replace(options, revise=joiner))
    places = {}
    for label, theirs in joiner.plans.items():
        assert plan.origin and theirs.origin
        places[label] = theirs.origin.workdir
        origin = replace(plan.origin, inputs={**theirs.origin.inputs, **plan.origin.inputs})
        plan = replace(plan, inputs={**theirs.inputs, **plan.inputs}, origin=origin)
    return _with_revisions(plan, joiner.revisions, places)


def compile_again(run: Run, backend: str | None) -> Plan:
    """A stored comparison's own phases, priced anew."""
    stored = run.plan

    def revise(spec: Spec, located: Located) -> Spec:
        phases = {name: replace(p, backend=backend or p.backend) for name, p in stored.phases.items()}
        parts = {key: getattr(stored, key) for key in ("images", "hardware", "remote_inputs")}
        return replace(spec, phases=phases, evidence={**spec.evidence, "copy": {}}, **parts)

    places = {label: inside(run.dir, sources_folder(label)) for label in stored.revisions}
    return _with_revisions(compile_stored(run, backend=backend, revise=revise), stored.revisions, places)
