"""Row selectors, and `--row`, which selects, orders and renames rows."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from utl.common.errors import UTLError, make_choice_error
from utl.experiments.tables.groups import VARIANT_KEY, RunGroup, get_sort_key, group_runs
from utl.experiments.tables.row_labels import flatten_config, get_overrides, get_track

MAX_LISTED_LABELS = 20
PUBLISHED_SELECTOR = "published"
# A comma outside brackets, or the whitespace before NAME=.
TERM_SEPARATOR = re.compile(r", *(?![^(\[]*[)\]])| +(?=[\w.]+=)")


def select_rows(
    groups: Sequence[RunGroup], specs: Sequence[str], x_key: str = ""
) -> list[RunGroup]:
    """Return the groups that `specs` select, in that order. Each spec is `SELECTOR[:TITLE]`.

    Of a method's matching groups, those with the fewest overrides are selected. `x_key`, the key
    on a plot's x axis, does not count as an override, so a selector keeps a sweep over it.
    """
    if not specs:
        return list(groups)
    titles = {}
    positions: dict[int, int] = {}  # by the `id` of a run
    for position, spec in enumerate(specs):
        if spec == PUBLISHED_SELECTOR:
            continue
        matches, titles[position] = _resolve_spec(groups, spec)
        for group in _select_least_overridden(matches, x_key):
            for run in group.runs:
                if positions.setdefault(id(run), position) != position:
                    raise UTLError(
                        f"--row '{specs[positions[id(run)]]}' and --row '{spec}' both select "
                        f"'{group.format_label()}'. Remove one, or add a term to it."
                    )
    if not positions:
        raise UTLError(f"--row {PUBLISHED_SELECTOR} needs another --row that selects runs.")

    # Labels are rebuilt, as a hash or a backbone is needed only if the selected rows differ in it.
    groups_by_position = defaultdict(list)
    runs = [run for group in groups for run in group.runs if id(run) in positions]
    for group in group_runs(runs):
        groups_by_position[positions[id(group.first_run)]].append(group)
    dataset_splits = {group.first_run["dataset"]: group.dataset_splits for group in groups}
    selected = [
        replace(
            group,
            terms=_apply_title(group, titles[position], siblings),
            dataset_splits=dataset_splits[group.first_run["dataset"]],
            position=position,
        )
        for position, siblings in groups_by_position.items()
        for group in siblings
    ]
    _check_unique_labels(selected)
    return _sort_groups(selected)


def _resolve_spec(groups: Sequence[RunGroup], spec: str) -> tuple[list[RunGroup], str]:
    """Return the groups that `spec` matches, and its title or "".

    Both parts may contain colons, as `timm:resnet50` does: the longest selector that matches wins.
    """
    parts = spec.split(":")
    for part_count in range(len(parts), 0, -1):
        if matches := find_matching_groups(groups, ":".join(parts[:part_count]).strip()):
            return [groups[index] for index in matches], ":".join(parts[part_count:]).strip()
    raise make_selector_error("--row", spec, groups)


def _select_least_overridden(groups: Sequence[RunGroup], x_key: str) -> list[RunGroup]:
    def get_rank(group: RunGroup) -> tuple[bool, int, bool]:
        override_count = len(get_overrides(group.first_run).keys() - {x_key})
        return bool(group.track), override_count, VARIANT_KEY in group.terms

    best_ranks: dict[str, tuple[bool, int, bool]] = {}
    for group in sorted(groups, key=get_rank):
        best_ranks.setdefault(group.first_run["method"], get_rank(group))
    return [group for group in groups if get_rank(group) == best_ranks[group.first_run["method"]]]


def _apply_title(group: RunGroup, title: str, siblings: Sequence[RunGroup]) -> dict[str, str]:
    """Return the label terms: `title`, the track, and the terms that not all `siblings` share."""
    if not title:
        return group.terms
    if track := get_track(group.first_run):
        title += f" ({', '.join(track)})"
    terms = {
        key: term
        for key, term in group.terms.items()
        if any(sibling.terms.get(key) != term for sibling in siblings)
    }
    if "method" in terms:
        title += f", {terms.pop('method')}"
    return {"method": title} | terms


def _check_unique_labels(groups: Sequence[RunGroup]) -> None:
    label_counts = Counter(
        (group.first_run["dataset"], group.first_run["shots"], group.format_label())
        for group in groups
    )
    for (dataset, _, label), count in label_counts.items():
        if count > 1:
            raise UTLError(f"--row: {count} rows of {dataset} are titled '{label}'. Rename one.")


def _sort_groups(groups: Sequence[RunGroup]) -> list[RunGroup]:
    """Sort by task and position. The block with the last position is the last of its task."""
    last_positions = {
        (group.data_hash, group.track): group.position
        for group in sorted(groups, key=lambda group: group.position)
    }
    return sorted(
        groups,
        key=lambda group: (
            group.first_run["dataset"],
            get_sort_key(group.first_run["shots"]),
            last_positions[group.data_hash, group.track],
            group.position,
        ),
    )


def find_matching_groups(groups: Sequence[RunGroup], selector: str) -> list[int]:
    """Return the indices of the matching groups. Exact letter case separates `CoOp` from `coop`."""
    matches = [index for index, group in enumerate(groups) if _is_match(group, selector)]
    terms = TERM_SEPARATOR.split(selector)
    return [index for index in matches if groups[index].first_run["method"] in terms] or matches


def make_selector_error(option: str, selector: str, groups: Sequence[RunGroup]) -> UTLError:
    labels = list(dict.fromkeys(f"'{group.format_label()}'" for group in groups))
    return make_choice_error(option, selector, labels[:MAX_LISTED_LABELS])


def _is_match(group: RunGroup, selector: str) -> bool:
    """A selector is a row label, or a list of terms such as `utl, ViT-B/16, SMOOTHING=0.05`."""
    if selector == group.format_label():
        return True
    run = group.first_run
    terms = [*group.terms.values(), run["method"], run["backbone"], run["door"]]
    for key, value in flatten_config(run).items():
        terms += [f"{key}={value}", f"{key.rpartition('.')[2]}={value}"]
    return set(map(_parse_term, TERM_SEPARATOR.split(selector))) <= set(map(_parse_term, terms))


def _parse_term(term: str) -> tuple[str, object]:
    """Return (name, value), ignoring case, spaces, brackets and the notation of a number."""
    key, _, text = term.casefold().replace(" ", "").partition("=")
    with suppress(ValueError):
        return key, float(text)
    return key, text.strip("[]()")
