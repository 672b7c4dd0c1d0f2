"""The choice of each row's baseline."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from operator import itemgetter

from utl.experiments.tables.groups import RunGroup
from utl.experiments.tables.row_labels import get_overrides
from utl.experiments.tables.row_selection import find_matching_groups, make_selector_error

DEFAULT_BASELINE = "utl"


def select_baselines(groups: Sequence[RunGroup], selector: str | None) -> dict[int, int]:
    """Map the index of each group that has a baseline to the index of that baseline.

    The candidates are the groups that match `selector`, by default `utl`. If `utl` has no run,
    they are the groups of the same method. The candidate with the fewest overrides wins,
    preferably on the same backbone. Without `selector`, a group on another track is compared with
    the same method on the default track, if that was run.
    """
    matches = find_matching_groups(groups, selector or DEFAULT_BASELINE)
    if selector and not matches:
        raise make_selector_error("--baseline", selector, groups)

    def list_scopes(group: RunGroup) -> list[Hashable]:
        """Return the scopes in which to look for a baseline, the narrowest first."""
        run = group.first_run
        scope = (
            run["dataset"],
            run["shots"],
            run["collection"],
            None if matches else run["method"],
        )
        return [(scope, run["backbone"]), scope]

    candidates = sorted(
        matches or range(len(groups)),
        key=lambda index: (groups[index].track, len(get_overrides(groups[index].first_run))),
    )
    best_by_scope: dict[Hashable, int] = {}
    for index in candidates:
        for scope in list_scopes(groups[index]):
            best_by_scope.setdefault(scope, index)

    baselines: dict[int, int] = {}
    for index, group in enumerate(groups):
        choices = [best_by_scope.get(scope) for scope in list_scopes(group)]
        if group.track and not selector:
            choices.insert(0, _find_default_track_group(group, groups))
        for choice in choices:
            if choice is not None and choice != index:
                baselines.setdefault(index, choice)
    return baselines


def _find_default_track_group(group: RunGroup, groups: Sequence[RunGroup]) -> int | None:
    """Return the index of the same method's default-track group with the closest settings."""
    get_key = itemgetter("method", "dataset", "shots", "collection", "backbone")
    term_distances = {
        index: len(candidate.terms.items() ^ group.terms.items())
        for index, candidate in enumerate(groups)
        if not candidate.track and get_key(candidate.first_run) == get_key(group.first_run)
    }
    return min(term_distances, key=term_distances.__getitem__, default=None)
