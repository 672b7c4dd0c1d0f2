// The decisions: which images a key or a button applies to, and which label it assigns.

import * as grid from "./grid.js";
import { formatCount } from "./dom.js";
import { openClassPicker } from "./picker.js";
import { getLabel, getLabels, REJECT_LABEL, saveLabels, SKIP_LABEL, state } from "./store.js";
import { getCurrentView } from "./views.js";

const TOP_CLASS_COUNT = 3;

// Returns the label that "Right" confirms. An existing decision takes precedence over the model.
export function getDisplayedLabel(id) {
  const image = state.model.images[id];
  return getLabel(id) ?? (getCurrentView() === "suspects" ? image.training_label : image.prediction);
}

// Returns the [label, probability] pairs that the keys 1 to 3 assign, by mean probability over `ids`.
export function getTopClasses(ids) {
  if (ids.length === 1) return state.model.images[ids[0]].top;
  const means = new Map();
  for (const [label, probability] of ids.flatMap((id) => state.model.images[id].top)) {
    means.set(label, (means.get(label) ?? 0) + (probability ?? 1) / ids.length);
  }
  return [...means].sort((a, b) => b[1] - a[1]).slice(0, TOP_CLASS_COUNT);
}

// Labels each of `ids` with `getImageLabel(id)`, and advances the cursor. If the server rejects the
// edit, the cursor and the selection are restored.
function annotateImages(ids, getImageLabel, expected = getLabels(ids)) {
  const { cursor } = grid;
  const selectedIds = [...grid.selection];
  const nextId = grid.findNextId(ids);
  const restoreSelection = () => {
    grid.setSelection(selectedIds);
    grid.setCursor(cursor);
  };
  saveLabels(Object.fromEntries(ids.map((id) => [id, getImageLabel(id)])), expected, restoreSelection);
  for (const id of ids) grid.selection.delete(id);
  grid.setCursor(nextId);
}

function assignTopClass(ids, rank) {
  const [label] = getTopClasses(ids)[rank] ?? [];
  if (label) annotateImages(ids, () => label);
}

function promptForClass(title, ids, suggestion) {
  const expected = getLabels(ids); // another tab may decide an image while the dialog is open
  const onSelect = (label) => annotateImages(ids, () => label, expected);
  openClassPicker(`${title} ${formatCount(ids.length, "image")}`, onSelect, suggestion);
}

export const DECISION_KEYS = {
  r: (ids) => annotateImages(ids, getDisplayedLabel),
  c: (ids) => promptForClass("Class of", ids),
  n: (ids) => promptForClass("New class for", ids, grid.getSuggestedName(ids[0])),
  x: (ids) => annotateImages(ids, () => REJECT_LABEL),
  s: (ids) => annotateImages(ids, () => SKIP_LABEL),
  delete: (ids) => ids.some(getLabel) && annotateImages(ids, () => null),
  1: (ids) => assignTopClass(ids, 0),
  2: (ids) => assignTopClass(ids, 1),
  3: (ids) => assignTopClass(ids, 2),
};
