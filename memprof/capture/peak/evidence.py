"""Gathers what the what-ifs need from the program's objects, as a traced backward begins."""

from collections import defaultdict
from typing import Any

import torch

from memprof.capture.core import tensors
from memprof.capture.core.attributes import all_instances, class_name, instance_dict
from memprof.capture.core.models import Models, optimized_by, parameters_of
from memprof.capture.core.stacks import calling_sites, current_stack
from memprof.capture.holders import roots
from memprof.capture.peak.liveness import unused_variables
from memprof.capture.peak.sightings import Moments, Sightings, place_of
from memprof.capture.peak.step_log import Place
from memprof.capture.peak.survey import survey_heap, survey_state
from memprof.capture.peak.what_ifs import Evidence
from memprof.sources import torch_private

_CAN_BE_FUSED = (torch.optim.Adam, torch.optim.AdamW)


def gather_evidence(models: Models, row: int, seen: Sightings, moments: Moments) -> Evidence:
    evidence = Evidence(moments, calling_sites(current_stack()))
    state = survey_state(models, row, seen, moments)
    unused = unused_variables(roots.running_frames())
    scan = survey_heap(state, seen, moments, unused)
    evidence.held = scan.reached.keys() - scan.only_in_graphs
    with torch_private.no_torch_function():
        if scan.complete:
            evidence.unused = _with_aliases(scan.only_in_unused, unused)
        if not models.zero_wrappers(row):
            _find_untrained(evidence, models.modules(row), models.optimizers(row))
    evidence.has_one_optimizer = len(models.optimizers(row)) == 1
    for optimizer in models.optimizers(row):
        groups = instance_dict(optimizer).get("param_groups", ())
        if type(optimizer) in _CAN_BE_FUSED and not any(group.get("fused") for group in groups):
            evidence.unfused_optimizer = class_name(type(optimizer))
    return evidence


def _with_aliases(
    by_variable: dict[tuple[str, str], list[Place]], unused: frozenset[tuple[str, str]]
) -> dict[str, list[Place]]:
    """Deleting `outputs` frees nothing while `logits` names a part of it, so list them both."""
    owners = {place: variable for variable, places in by_variable.items() for place in places}
    names = defaultdict(list, {variable: [variable[1]] for variable in by_variable})
    for scope, name, value in roots.users_roots(roots.running_frames()) if owners else ():
        if (scope, name) in unused:
            for _, tensor in tensors.tensors_in(value, name):
                owner = owners.get(place_of(tensor) or ("", 0))
                if owner is not None and name not in names[owner]:
                    names[owner].append(name)
    return {", ".join(names[variable]): places for variable, places in by_variable.items()}


def _find_untrained(evidence: Evidence, modules: list[Any], optimizers: list[Any]) -> None:
    """Models that have gradients, though no optimizer has any of their weights."""
    trained = {id(weight) for optimizer in optimizers for weight in optimized_by(optimizer)}

    def is_trained(module: Any) -> bool:
        return any(id(weight) in trained for weight in parameters_of(module))

    # If the optimizer has no model's weights, it updates master copies of them.
    if not any(map(is_trained, modules)):
        return
    gradients = {id(module): _gradients_of(module) for module in modules if not is_trained(module)}
    if not any(gradients.values()):
        return
    for optimizer in all_instances(torch.optim.Optimizer):  # also those that have yet to step
        if "param_groups" in instance_dict(optimizer):
            trained.update(map(id, optimized_by(optimizer)))
    for module in modules:
        if gradients.get(id(module)) and not is_trained(module):
            name = class_name(type(module))
            evidence.untrained_gradients.setdefault(name, []).extend(gradients[id(module)])
            evidence.untrained_calls[id(module)] = name


def _gradients_of(module: Any) -> list[Place]:
    return [place for p in parameters_of(module) if (place := place_of(tensors.grad_of(p)))]
